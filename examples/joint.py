"""One lifetime from two instruments: a voltage with Gaussian noise, and counts of photons."""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl


def decay(t, a: jl.Positive = 10.0, tau: jl.Positive = 1.0):
    return a * jnp.exp(-t / tau)


rng = np.random.default_rng(0)
early, late = np.linspace(0, 2, 25), np.linspace(2, 9, 40)
runs = {
    "volts": (early, 5 * np.exp(-early / 2) + rng.normal(0, 0.3, 25), jl.noise.gaussian),
    "photons": (late, rng.poisson(80 * np.exp(-late / 2)), jl.noise.poisson),
}
terms = {name: jl.Term(decay, t, y, noise=noise) for name, (t, y, noise) in runs.items()}
joint = jl.fit_joint(terms, shared=["tau"])
print(joint.summary())

figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
fits = {}
for ax, (name, (t, y, noise)) in zip(axes[:2], runs.items(), strict=True):
    fits[f"{name} alone"] = jl.maximize_likelihood(decay, t, y, noise=noise)
    ax.plot(t, y, "o", color="0.4", markersize=4)
    ax.plot(t, joint[name].predict(t), label="joint fit")
    ax.fill_between(t, *joint[name].confidence_band(t), alpha=0.3, label="95% band")
    ax.set(xlabel="time", ylabel=name)
axes[0].legend()
for name, fit in (fits | {"joint": joint}).items():
    axes[2].errorbar(name, fit.params["tau"], fit.stderr["tau"], fmt="o", color="C0", capsize=4)
axes[2].axhline(2, color="gray", linestyle="--")
axes[2].set(ylabel="lifetime ± one error (truly 2)", xlim=(-0.5, 2.5))

path = Path("build/examples/joint.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
