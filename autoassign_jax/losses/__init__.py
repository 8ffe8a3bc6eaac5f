"""The AutoAssign loss, and the label assignment inside it."""
