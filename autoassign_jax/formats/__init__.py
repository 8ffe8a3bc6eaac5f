"""One reader per annotation format, and what finds the format, the splits and the images."""
