"""YOLO text labels, described by a data.yaml (Ultralytics) or by a list of class names (Darknet).

The format leaves much to convention. `reader` finds the images of each split, and reads it in three more
steps: the class `names`, the `label_files` of those images, and the `lines` of those files.
"""
