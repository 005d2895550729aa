import jax
import pytest

import scorejax as sj

IMAGE_HOOKS = ["is_mirror_symmetric", "is_local", "at_step", "for_volumes", "for_channels"]


class WhiteNoise(sj.AbstractPrior):
    sigma_range = (0.0, 1.0)
    shape = None

    def unchecked_score(self, x, sigma):
        return -x / (1 + sigma**2)


def test_priors_compare_and_hash_by_identity(mixture):
    copy = jax.tree.map(lambda leaf: leaf, mixture)
    assert mixture == mixture and copy != mixture
    assert len({mixture, copy, mixture}) == 2


@pytest.mark.parametrize("hook", IMAGE_HOOKS)
def test_image_hook_requires_image_prior(hook):
    assert not hasattr(sj.AbstractPrior, hook)
    message = rf"Custom defines {hook}, .* Derive Custom from `scorejax\.AbstractImagePrior`"
    with pytest.raises(TypeError, match=message):
        type("Custom", (WhiteNoise,), {hook: True})
    assert getattr(type("Custom", (WhiteNoise, sj.AbstractImagePrior), {hook: True})(), hook)


def test_image_hook_is_detected_in_field_and_mixin():
    class Mixin:
        is_local = True

    with pytest.raises(TypeError, match="defines is_local"):

        class WithMixin(Mixin, WhiteNoise):
            pass

    with pytest.raises(TypeError, match="defines is_local"):

        class WithField(WhiteNoise):
            is_local: bool
