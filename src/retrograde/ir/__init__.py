"""The intermediate representation: structured SSA that holds a whole launch."""
