"""Reading labelled data sets.

`open` is the way in. `detect` tells the format, whose module yields the `rows` of each split, and `builder`
makes a `Dataset` of those. A format's module offers `find_files`, which picks its files out of a folder's,
and `find_splits`, which gives a reader for each split in them.
"""
