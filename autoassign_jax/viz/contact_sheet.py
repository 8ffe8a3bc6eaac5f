# MOVED
# ruff: noqa
from autoassign_jax.viz.boxes import contact_sheet, draw_tile
