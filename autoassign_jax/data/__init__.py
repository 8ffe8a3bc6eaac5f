"""From files to batches: one reader per format, transforms, the batch plan and the loader."""
