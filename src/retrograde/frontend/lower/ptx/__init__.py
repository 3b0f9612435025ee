"""The common instructions of inline PTX, as the operations that they are."""
