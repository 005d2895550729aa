"""A classifier that distinguishes data from a model's samples. Its logit is their log ratio."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax._tracing import jit_small
from scorejax.densities.normalized import LogRatio
from scorejax.networks.layers import init_layers
from scorejax.training.early_stopping import train_with_early_stopping
from scorejax.training.optimizers import create_cosine_optimizer

# Rows are repeated to these counts, so that one compiled program serves every table.
_NUM_TRAINING_PAIRS = 8192
_NUM_HELD_OUT_PAIRS = 512
_WIDTHS = 48, 24
_NUM_STEPS = 1000
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.1

type _Pairs = tuple[Float[Array, "pairs dim"], Float[Array, "pairs dim"]]


@jit_small
def init_classifier(key: PRNGKeyArray, dim: int) -> LogRatio:
    """Return a classifier whose logit is 0 everywhere."""
    *hidden, readout = init_layers(key, (dim, *_WIDTHS, 1))
    return LogRatio((*hidden, jax.tree.map(jnp.zeros_like, readout)))


def train_classifier(
    key: PRNGKeyArray, rows: Float[Array, "rows dim"], samples: Float[Array, "samples dim"]
) -> tuple[LogRatio, Bool[Array, ""]]:
    """Estimate the log ratio of the density of `rows` to that of `samples`, by logistic regression.

    Both are in random order, and of about unit scale. The second result is whether the classifier
    is significantly better than chance on a held-out fifth of each. If not, its logit is 0.
    """

    def split(points: Array) -> tuple[Array, Array]:
        count = min(len(points) // 5 + 1, _NUM_HELD_OUT_PAIRS)
        training = count + np.arange(_NUM_TRAINING_PAIRS) % (len(points) - count)
        return points[training], points[np.arange(_NUM_HELD_OUT_PAIRS) % count]

    training, held_out = zip(split(rows), split(samples), strict=True)
    # Repeating the held-out rows shrinks the standard error that early stopping computes.
    num_repeats = max(5 * _NUM_HELD_OUT_PAIRS / min(len(rows), len(samples)), 1)
    return _train(key, training, held_out, to_device(num_repeats**0.5))


@jit_small
def _train(
    key: PRNGKeyArray, training: _Pairs, held_out: _Pairs, improvement_z: Array
) -> tuple[LogRatio, Array]:
    model_key, key = jax.random.split(key)
    classifier, history = train_with_early_stopping(
        key,
        init_classifier(model_key, training[0].shape[1]),
        _compute_loss,
        create_cosine_optimizer("adam", _LEARNING_RATE, _WEIGHT_DECAY, _NUM_STEPS),
        training,
        held_out,
        num_steps=_NUM_STEPS,
        ema_decay=0.98,
        improvement_z=improvement_z,
    )
    return classifier, history.best_step > 0


def _compute_loss(classifier: LogRatio, batch: _Pairs, key: PRNGKeyArray) -> Array:
    row_logits, sample_logits = classifier(jnp.stack(batch))
    return jnp.mean(jax.nn.softplus(-row_logits) + jax.nn.softplus(sample_logits))
