"""A life test that ends before all parts have failed: the survivors are censored, not dropped."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

SCALE, SHAPE, END = 1000.0, 2.0, 900.0
life = SCALE * np.random.default_rng(0).weibull(SHAPE, 200)
failed = life < END

samples = {
    "survivors censored": jl.Censored(np.minimum(life, END), np.where(failed, life, np.inf)),
    "survivors dropped": life[failed],
}
hours = np.linspace(1, 2000, 200)

figure, ax = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
seen = np.sort(life[failed])
ax.step(seen, 1 - np.arange(1, len(seen) + 1) / len(life), "k", where="post", label="observed")
ax.plot(hours, np.exp(-((hours / SCALE) ** SHAPE)), "--", color="gray", label="truth")
for name, y in samples.items():
    fit = jl.maximize_likelihood(jl.Constant(), y=y, noise=jl.noise.weibull)
    print(name, fit.summary(), sep="\n", end="\n\n")
    ax.plot(hours, 1 - fit.predictive().cdf(hours), label=f"{name}: scale {fit.w:.0f} h")
ax.axvline(END, color="0.7", linewidth=1)
ax.set(xlabel="hours", ylabel="share still working", title=f"A test that ends at {END:.0f} hours")
ax.legend()

path = Path("build/examples/censored.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
