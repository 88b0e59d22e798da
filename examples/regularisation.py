"""Learn a prior's scale by gradient descent on held-out likelihood, through the fit itself."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxlik as jl

rng = np.random.default_rng(0)
x = rng.normal(size=(240, 20))
y = x @ rng.normal(0, 0.3, 20) + rng.normal(size=240)
train, held_out = slice(40), slice(40, None)


@jax.jit
@jax.value_and_grad
def loss(log_scale):
    prior = {"w": jl.prior.normal(0, jnp.exp(log_scale))}
    fit = jl.maximize_likelihood(jl.Linear(), x[train], y[train], prior=prior, sigma=1.0)
    return -fit.predictive(x[held_out]).log_prob(y[held_out]).mean()


optimizer, log_scale, steps = optax.sgd(1.5), np.float64(0.5), []
state = optimizer.init(log_scale)
for _ in range(30):
    value, gradient = loss(log_scale)
    steps.append((np.exp(log_scale), value))
    update, state = optimizer.update(gradient, state)
    log_scale = optax.apply_updates(log_scale, update)
print(f"learnt scale: {np.exp(log_scale):.2f} (the weights were drawn with 0.3)")

scales = np.geomspace(0.02, 5, 60)
figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
ax.semilogx(scales, [loss(np.log(scale))[0] for scale in scales], color="gray", label="every scale")
ax.plot(*np.transpose(steps), "o", label="gradient descent")
ax.set(xlabel="scale of the prior", ylabel="held-out loss per row")
ax.legend()

path = Path("build/examples/regularisation.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
