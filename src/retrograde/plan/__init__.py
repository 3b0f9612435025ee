"""What is asked of the compiler, and what it answers: records that the runtime reads without the compiler."""
