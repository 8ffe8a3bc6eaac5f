# MOVED
# ruff: noqa
from tests.formats.tfds.coco_folder import write_coco, write_zips
