# MOVED
# ruff: noqa
from autoassign_jax.data.file_names import base_name, fold, image_stem, without_upload_prefix
