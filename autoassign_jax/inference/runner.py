# TEMPORARY
# ruff: noqa
from autoassign_jax.inference.network import images_per_device
from autoassign_jax.inference.predictor import Predictor


def Runner(detector, devices, **options):
    predictor = Predictor(detector, devices=devices, max_detections=detector.limit, **options)
    return lambda readers, workers=0: (x for _, x in predictor.each(readers, lambda f: f(), workers=workers))
