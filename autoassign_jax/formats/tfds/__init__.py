"""COCO in the format of TensorFlow Datasets, read and prepared without TensorFlow."""
