# MOVED
# ruff: noqa
from tests.formats.exports import BOX, coco, kinds, write, write_coco, write_heic, write_image, write_tree
