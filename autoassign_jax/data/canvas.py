# TEMPORARY: use Pipeline.filling_steps
# ruff: noqa
import math


def steps_to_fill_cache(plan):  # type: ignore
    draws = plan.batch_size * (1 + 3 * plan.config.augment.mosaic_probability)
    return round(-math.log(0.05) * len(plan.dataset) * plan.config.cached_views / draws)
