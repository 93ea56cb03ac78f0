"""Opens a checkpoint in any format, and presents its tensors under the names that its model loads."""
