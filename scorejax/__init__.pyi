from .derivatives.geometry import denoised_moments, find_mode, find_ridge, local_dimension
from .derivatives.hessian import divergence, hessian, hessian_diagonal, hessian_vector_product
from .derivatives.spectrum import hessian_eigenpairs
from .files.images import Image, read_image, write_image
from .inverse.algorithms import diffpir, pnp_sgd, red, snore
from .inverse.blur import Blur, Downsample
from .inverse.descent import Options, Result, Trace
from .inverse.kernels import disk_kernel, gaussian_kernel, motion_kernel
from .inverse.least_squares import adjoint, operator_norm
from .inverse.likelihoods import (
    AbstractLikelihood,
    FisherTippettLikelihood,
    GaussianLikelihood,
    PoissonLikelihood,
)
from .inverse.metrics import psnr, ssim
from .inverse.noise import estimate_noise
from .inverse.operators import AbstractOperator, Mask, Matrix
from .inverse.posing import Speckle
from .inverse.presets import Preset, preset
from .inverse.regularizer import snore_gradient, snore_objective, snore_regularizer
from .inverse.restore import Restoration, restore
from .inverse.schedule import Schedule
from .learning.constraints import project_weights, sobolev_penalty, sobolev_seminorms
from .learning.early_stopping import train_with_early_stopping
from .learning.fit import fit
from .learning.images import train_image_prior
from .learning.metrics import fisher_divergence, held_out_loss, hessian_error
from .learning.objectives import dsm_loss, ism_loss
from .learning.train import train
from .priors.adapters import from_denoiser, from_distribution, from_noise_predictor, from_score
from .priors.base import AbstractPrior
from .priors.drunet import DRUNet, convert_drunet
from .priors.image import ImagePrior, image_prior
from .priors.manifold import NoisyManifold, smooth_map
from .priors.mixture import GaussianMixture
from .priors.mlp import EnergyMLP, ScoreMLP
from .priors.network import AbstractImageNetwork
from .priors.ornstein_uhlenbeck import ou_score, ou_sigma
from .priors.unet import UNet
from .sampling.base import AbstractLangevin
from .sampling.distribution import ScorePrior
from .sampling.elbo import ScoreELBO
from .sampling.generation import flow_log_likelihood, probability_flow, reverse_sde
from .sampling.images import ImagePosterior, image_posterior
from .sampling.mala import MALA
from .sampling.moments import Moments, running_moments
from .sampling.state import LangevinState
from .sampling.unadjusted import BAOAB, ULA, AnnealedLangevin, Ozaki, PnPULA
from .saving import load, save

__all__ = [
    "BAOAB",
    "MALA",
    "ULA",
    "AbstractImageNetwork",
    "AbstractLangevin",
    "AbstractLikelihood",
    "AbstractOperator",
    "AbstractPrior",
    "AnnealedLangevin",
    "Blur",
    "DRUNet",
    "Downsample",
    "EnergyMLP",
    "FisherTippettLikelihood",
    "GaussianLikelihood",
    "GaussianMixture",
    "Image",
    "ImagePosterior",
    "ImagePrior",
    "LangevinState",
    "Mask",
    "Matrix",
    "Moments",
    "NoisyManifold",
    "Options",
    "Ozaki",
    "PnPULA",
    "PoissonLikelihood",
    "Preset",
    "Restoration",
    "Result",
    "Schedule",
    "ScoreELBO",
    "ScoreMLP",
    "ScorePrior",
    "Speckle",
    "Trace",
    "UNet",
    "adjoint",
    "convert_drunet",
    "denoised_moments",
    "diffpir",
    "disk_kernel",
    "divergence",
    "dsm_loss",
    "estimate_noise",
    "find_mode",
    "find_ridge",
    "fisher_divergence",
    "fit",
    "flow_log_likelihood",
    "from_denoiser",
    "from_distribution",
    "from_noise_predictor",
    "from_score",
    "gaussian_kernel",
    "held_out_loss",
    "hessian",
    "hessian_diagonal",
    "hessian_eigenpairs",
    "hessian_error",
    "hessian_vector_product",
    "image_posterior",
    "image_prior",
    "ism_loss",
    "load",
    "local_dimension",
    "motion_kernel",
    "operator_norm",
    "ou_score",
    "ou_sigma",
    "pnp_sgd",
    "preset",
    "probability_flow",
    "project_weights",
    "psnr",
    "read_image",
    "red",
    "restore",
    "reverse_sde",
    "running_moments",
    "save",
    "smooth_map",
    "snore",
    "snore_gradient",
    "snore_objective",
    "snore_regularizer",
    "sobolev_penalty",
    "sobolev_seminorms",
    "ssim",
    "train",
    "train_image_prior",
    "train_with_early_stopping",
    "write_image",
]
