"""What a noise is: a log-density, and the optional parts that some methods need."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated, Any

from jaxlik.links import check_link
from jaxlik.noise.recipes import Origin, stamp
from jaxlik.signatures import Constraint, Parameter, Signature, read_signature
from jaxlik.status import InputError

Part = Callable[..., Any]


@dataclass(frozen=True)
class Support:
    """The values that `y` may take."""

    low: float = -math.inf
    high: float = math.inf
    open: bool = False  # the ends themselves are excluded
    integer: bool = False
    at_most: str | None = None  # a parameter that is an upper end too
    description: str = ""  # completes "y must be ..."
    remedy: str = ""
    within: "Support | None" = None  # of an inner noise, whose limits hold too
    zero: bool = False  # 0 has a mass of its own, whatever the inner noise allows

    @property
    def is_real_line(self) -> bool:
        return self.low == -math.inf and self.high == math.inf and not (self.integer or self.zero)

    @property
    def inside(self) -> float:
        """A possible value, to stand in for impossible ones so that derivatives stay finite."""
        if self.low == -math.inf:
            return 0.0 if self.high == math.inf else self.high - abs(self.high) - 1
        if self.integer:
            return self.low
        return self.low + abs(self.low) + 1 if self.high == math.inf else (self.low + self.high) / 2

    def excludes(self, y: Any, values: Mapping[str, Any]) -> Any:
        """Where `y`, a NumPy or JAX array, is impossible. NaN is not."""
        outside = (y < self.low) | (y > self.high)
        if self.open:
            outside |= (y == self.low) | (y == self.high)
        if self.integer:
            outside |= abs(y - y.round()) > 0
        if self.within:
            inner = self.within.excludes(y, values)
            outside |= inner & (y != 0) if self.zero else inner
        if self.at_most and self.at_most in values:
            outside |= y > values[self.at_most]
        return outside


@dataclass(frozen=True, eq=False, repr=False)
class Noise:
    """A log-density `(y, mu, **parameters)` of one observation. `define` makes one.

    Every part takes all the noise's parameters, by keyword, and broadcasts.
    """

    name: str
    log_density: Part
    signature: Signature
    scale: Part | None = None  # (**parameters); a power of exactly one of them
    cdf: Part | None = None  # (y, mu, ...)
    log_cdf: Part | None = None  # (y, mu, ...) and its complement, both exact far into the tails
    log_sf: Part | None = None
    log_tails: Part | None = None  # both of them at once, for the cost of one
    quantile: Part | None = None  # (q, mu, ...); otherwise found from the cdf
    mean: Part | None = None  # (mu, ...)
    std: Part | None = None  # (mu, ...)
    sample: Part | None = None  # (key, mu, ...): one draw for each element of mu
    support: Support = Support()
    link: str = "identity"
    smooth: bool | None = None  # None: found out by probing the density

    # The log-density as a function of a link's predictor, where going through mu loses digits.
    on_link: Mapping[str, Part] = field(default_factory=dict)
    # (y, **given): a term that `on_link` leaves out, to be summed once. `log_density` has it.
    constant: Part | None = None
    # The shortcuts: exp(-β r² / 2), or exp(-β cost · |r|) with one cost above and one below mu.
    is_gaussian: bool = False
    costs: tuple[float, float] | None = None
    # Whether `mu` is the mean of y, or of y / trials. A user's `mean` part is checked when used.
    mu_is_mean: bool = False
    # (t, mu, ...): E[Y − mean; Y > t] over the density at t, in the units of `mu`. It gives the
    # mean under truncation in closed form.
    stein_kernel: Part | None = None
    # The link on whose scale `scale` measures the distance of y from `mu`.
    scale_link: str = "identity"
    # Huber's: a fit takes the concomitant scale and the M-estimator's errors.
    is_m_estimator: bool = False
    # Parameters that are data, and must be given through `fixed`.
    given: tuple[str, ...] = ()
    # Parameters that have a model of their own.
    varied: Mapping[str, Any] = field(default_factory=dict)
    # For a mixture with a flat background: the chance that y came from it, as (y, mu, ...).
    # Every part of such a noise also takes `span`, the (low, high) ends of the background.
    outlier_probability: Part | None = None
    # The noise of the length of a residual that has this many dimensions.
    radial: Callable[[int], "Noise"] | None = None
    # Ours, so it reads nothing that can change, and need not be traced on every call.
    pure: bool = False
    # The public call that made it. A copy made by `replace` is another noise, and has none.
    origin: Origin | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # So that `functools.partial(student_t, df=4)` is a noise too.
        argument = inspect.Parameter
        leading = [argument(name, argument.POSITIONAL_OR_KEYWORD) for name in ("y", "mu")]
        named = [
            argument(
                p.name,
                argument.KEYWORD_ONLY,
                default=argument.empty if p.default is None else p.default,
                annotation=Annotated[Any, p.constraint],
            )
            for p in self.parameters
        ]
        object.__setattr__(self, "__signature__", inspect.Signature(leading + named))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.signature.parameters

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    def __call__(self, y: Any, mu: Any, *values: Any, **named: Any) -> Any:
        defaults = {p.name: p.default for p in self.parameters if p.default is not None}
        return self.log_density(y, mu, **defaults | dict(zip(self.names, values)) | named)  # noqa: B905

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple:
        if self.origin is None:
            return Noise, tuple(getattr(self, f.name) for f in fields(self) if f.init)
        return Origin.rebuild, (self.origin,)

    @property
    def recipe(self) -> dict[str, Any] | None:
        """JSON data for `from_recipe`, or None if it holds a user's function or a model."""
        return None if self.origin is None else self.origin.recipe()


def define(
    log_density: Part,
    *,
    scale: Part | None = None,
    cdf: Part | None = None,
    sample: Part | None = None,
    support: tuple[float | None, float | None] | Support | None = None,
    link: str = "identity",
    smooth: bool | None = None,
    quantile: Part | None = None,
    mean: Part | None = None,
    std: Part | None = None,
    log_cdf: Part | None = None,
    log_sf: Part | None = None,
    name: str | None = None,
) -> Noise:
    """Add optional parts to a log-density `(y, mu, **parameters)`.

    Args:
        log_density: Of one observation, with all its constants.
        scale: `(**parameters)`, a power of one of them. It allows `sigma=` and `fit.scale`.
        cdf: `(y, mu, **parameters)`. It allows quantiles, prediction intervals and censoring.
        sample: `(key, mu, **parameters)`, one draw for each element of `mu`.
        support: `(low, high)`, with None for an open end. A `y` outside it is refused.
        link: The default link of linear models and formulas.
        smooth: False if the density has a kink. By default it is probed.
        quantile: `(q, mu, **parameters)`. By default the cdf is inverted.
        mean: `(mu, **parameters)`, for `predictive`. If it returns `mu`, then under
            `zero_inflated` and `truncated` a fit predicts the mean of y as observed.
        std: `(mu, **parameters)`, for `predictive`.
        log_cdf: Like `cdf`, for censoring far into the lower tail.
        log_sf: The log of 1 − cdf, for censoring far into the upper tail.
        name: For summaries. By default the function's.
    """
    check_link(link)
    parts: dict[str, Any] = {"scale": scale, "cdf": cdf, "log_cdf": log_cdf, "log_sf": log_sf}
    parts |= {"quantile": quantile, "mean": mean, "std": std, "sample": sample}
    for label, part in parts.items():
        if part is not None and not callable(part):
            raise InputError(f"{label} must be a function; got {part!r}.")
    if isinstance(log_density, Noise):
        signature, function = replace(log_density.signature, positional=0), log_density.log_density
    else:
        signature, function = read_signature(log_density, "noise", ("y", "mu")), log_density
    parameters = tuple(
        replace(p, constraint=Constraint.POSITIVE) if p.name == "beta" else p
        for p in signature.parameters
    )
    options: dict[str, Any] = {"support": _as_support(support), "link": link, "smooth": smooth}
    noise = Noise(
        name or getattr(log_density, "__name__", None) or getattr(log_density, "name", "custom"),
        lambda y, mu, **values: signature.call(function, (y, mu), values),
        replace(signature, parameters=parameters),
        mu_is_mean=mean is not None,
        **parts | options,
    )
    return stamp(noise, Origin("define", (log_density,), parts | options | {"name": name}))


def as_noise(noise: Any) -> Noise:
    if isinstance(noise, Noise):
        return noise
    if isinstance(noise, str):
        raise InputError(f"noise is a function, not a name: pass jl.noise.{noise.lower()}.")
    is_factory = inspect.isfunction(noise) and noise.__qualname__.isidentifier()
    if is_factory and str(noise.__module__).startswith("jaxlik.noise."):
        raise InputError(
            f"{noise.__name__} makes a noise; call it: jl.noise.{noise.__name__}(...)."
        )
    return define(noise)


def describe_range(low: float, high: float) -> str:
    if high == math.inf:
        return "finite" if low == -math.inf else f"at least {low:.12g}"
    return f"at most {high:.12g}" if low == -math.inf else f"between {low:.12g} and {high:.12g}"


def _as_support(support: Any) -> Support:
    if isinstance(support, Support):
        return support
    try:
        low, high = (None, None) if support is None else support
        low = float(-math.inf if low is None else low)
        high = float(math.inf if high is None else high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise InputError(f"support must be (low, high), with None for no limit; got {support!r}.")
    return Support(low, high, description=describe_range(low, high))
