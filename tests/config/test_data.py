from pathlib import Path

import pytest

from autoassign_jax.config.data import AugmentConfig, DataConfig, ResizeConfig
from autoassign_jax.errors import InputError

WRONG_VALUES = {
    (ResizeConfig, "data.resize"): {
        "short_side": [0, 800.0, 2000],
        "long_side": ["1333", 799],
        "pad_multiple": [0, True],
    },
    (AugmentConfig, "data.augment"): {
        "flip_probability": [50, None],
        "vertical_flip_probability": [-0.1],
        "scale_range": [1.5, (0, 1), (2, 1), (1, 2, 3), ("1", "2"), (1, float("inf"))],
        "brightness": [float("nan")],
        "contrast": [1.5],
        "saturation": ["0.5"],
        "hue": [0.6],
    },
    (DataConfig, "data"): {
        "path": ["", 3],
        "images": [["a", "b"]],
        "default": ["voc"],
        "train_split": [2017],
        "val_split": [""],
        "val_fraction": [1, -0.1, "0.2"],
        "max_train_images": [0],
        "max_val_images": [1.5],
        "keep_empty_images": ["no"],
        "min_image_size": [-1],
        "max_shapes": [0],
        "workers": [-1],
        "resize": [(800, 1333)],
        "augment": [None],
    },
}


@pytest.mark.parametrize(("kind", "prefix"), WRONG_VALUES)
def test_a_wrong_value_of_any_field_is_refused_with_its_name(kind, prefix):
    assert set(WRONG_VALUES[kind, prefix]) == set(kind.__dataclass_fields__)
    for field, values in WRONG_VALUES[kind, prefix].items():
        for value in values:
            with pytest.raises(InputError) as caught:
                kind(**{field: value})
            assert f"{prefix}.{field}" in str(caught.value)
            assert repr(value) in str(caught.value)


def test_paths_and_lists_become_strings_and_tuples():
    loose = DataConfig(path=Path("export"), augment=AugmentConfig(scale_range=[0.5, 2]))
    assert {loose} == {DataConfig(path="export", augment=AugmentConfig(scale_range=(0.5, 2)))}
