"""How contributions to one adjoint are added up."""
