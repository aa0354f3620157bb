"""Peaks. A fit reports the `height`, `area` and `fwhm` of each, and `derived` takes those names."""

from typing import Literal

from jaxfit.fitting.model import Model
from jaxfit.models.curves import POSITIVE, Bounds, curve

By = Literal["height", "area"]

_GAUSSIAN = "exp(-0.5*((x - centre)/sigma)^2)"
_GAUSSIAN_AREA, _GAUSSIAN_FWHM = "sqrt(2*pi)*abs(sigma)", "sqrt(8*log(2))*abs(sigma)"
_VOIGT_WIDTHS: Bounds = {"sigma": POSITIVE, "gamma": POSITIVE}


def gaussian(prefix: str = "", *, by: By = "height") -> Model:
    """A Gaussian peak: amplitude·exp(−(x − centre)²/(2·sigma²)).

    With `by="area"`, the parameter `area` takes the place of `amplitude`.

    Examples:
        >>> x = np.linspace(-4, 4, 50)
        >>> result = jf.fit(jf.models.gaussian(by="area"), x, 3 * np.exp(-(x**2) / 2))
        >>> round(result.params["area"], 3), round(result.derived("fwhm").value, 3)
        (7.52, 2.355)
    """
    return _peak("gaussian", prefix, by, _GAUSSIAN, _GAUSSIAN_AREA, fwhm=_GAUSSIAN_FWHM)


def lorentzian(prefix: str = "", *, by: By = "height") -> Model:
    """A Lorentzian peak: amplitude/(1 + (x − centre)²/hwhm²).

    hwhm is the half width at half maximum. `by` is as for `gaussian`.
    """
    shape = "1/(1 + ((x - centre)/hwhm)^2)"
    return _peak("lorentzian", prefix, by, shape, "pi*abs(hwhm)", fwhm="2*abs(hwhm)")


def pseudo_voigt(prefix: str = "", *, by: By = "height") -> Model:
    """A Gaussian and a Lorentzian peak of one centre and fwhm, mixed by fraction.

    fraction is the Lorentzian's share of the height, or with `by="area"` of the area. It is bounded
    to (0, 1) unless a fit says otherwise.
    """
    square, bounds = "((x - centre)/fwhm)^2", {"fraction": (0.0, 1.0)}
    shape = f"(exp2(-4*{square})*(1 - fraction){{}} + fraction{{}}/(1 + 4*{square}))"
    if by != "area":
        area = "abs(fwhm)/2*((1 - fraction)*sqrt(pi/log(2)) + fraction*pi)"
        return _peak("pseudo_voigt", prefix, by, shape.format("", ""), area, bounds)
    formula = f"area*{shape.format('*sqrt(log(2)/pi)', '/pi')}*2/abs(fwhm)"
    height = "area*((1 - fraction)*sqrt(log(2)/pi) + fraction/pi)*2/abs(fwhm)"
    return curve("pseudo_voigt", formula, prefix, bounds, height=height)


def voigt(prefix: str = "", *, by: By = "area") -> Model:
    """A Gaussian convolved with a Lorentzian: area·voigt(x − centre, sigma, gamma).

    sigma is the Gaussian's standard deviation, and gamma the Lorentzian's half width at half
    maximum. Both are bounded at zero. With `by="height"`, `amplitude` takes the place of `area`.
    """
    shape, top = "voigt(x - centre, sigma, gamma)", "voigt(0, sigma, gamma)"
    fwhm = "fwhm_of(voigt(x, sigma, gamma), hypot(sigma, gamma))"
    if by != "area":
        return _peak("voigt", prefix, by, f"{shape}/{top}", f"1/{top}", _VOIGT_WIDTHS, fwhm=fwhm)
    return curve("voigt", f"area*{shape}", prefix, _VOIGT_WIDTHS, height=f"area*{top}", fwhm=fwhm)


def pearson7(prefix: str = "", *, by: By = "height") -> Model:
    """Pearson VII: amplitude/(1 + 4·(2^(1/exponent) − 1)·(x − centre)²/fwhm²)^exponent.

    The exponent is 1 for a Lorentzian. It is bounded to (0.5, 100), where the area is finite and
    the peak not yet a Gaussian. `by` is as for `gaussian`.
    """
    root = "expm1(log(2)/exponent)"
    shape = f"exp(-log1p(4*((x - centre)/fwhm)^2*{root})*exponent)"
    area = f"abs(fwhm)/2*sqrt(pi/{root})*exp(gammaln(exponent - 0.5) - gammaln(exponent))"
    return _peak("pearson7", prefix, by, shape, area, {"exponent": (0.5, 100.0)})


def gaussian_2d(prefix: str = "", *, by: By = "height", rotated: bool = False) -> Model:
    """A Gaussian spot in x and y, with an amplitude, and a centre and a sigma on each axis.

    amplitude·exp(−u²/(2·sigma_x²) − v²/(2·sigma_y²)), where u = x − centre_x and v = y − centre_y.
    If it is `rotated`, those axes turn from x towards y by `angle`, in radians. Its `area` is the
    integral over the plane. Pass the coordinates as `(x, y)` or `{"x": x, "y": y}`.
    """
    u, v = "(x - centre_x)", "(y - centre_y)"
    if rotated:
        u, v = f"({u}*cos(angle) + {v}*sin(angle))", f"({v}*cos(angle) - {u}*sin(angle))"
    shape = f"exp(-0.5*(({u}/sigma_x)^2 + ({v}/sigma_y)^2))"
    widths = {f"fwhm_{a}": _GAUSSIAN_FWHM.replace("sigma", f"sigma_{a}") for a in "xy"}
    return _peak("gaussian_2d", prefix, by, shape, "2*pi*abs(sigma_x*sigma_y)", {}, **widths)


def skewed_gaussian(prefix: str = "") -> Model:
    """A skew-normal peak: a Gaussian of this area, times 1 + erf(skew·(x − centre)/(sigma·√2)).

    A positive skew puts the tail at higher x. The centre is then below the maximum.
    """
    shape = f"{_GAUSSIAN}*erfc(-skew*(x - centre)/(sqrt(2)*abs(sigma)))/({_GAUSSIAN_AREA})"
    return _lopsided("skewed_gaussian", prefix, shape, "sigma")


def skewed_voigt(prefix: str = "") -> Model:
    """A Voigt peak of this area, times 1 + erf(skew·(x − centre)/(sigma·√2))."""
    shape = "voigt(x - centre, sigma, gamma)*erfc(-skew*(x - centre)/(sqrt(2)*abs(sigma)))"
    return _lopsided("skewed_voigt", prefix, shape, "hypot(sigma, gamma)", _VOIGT_WIDTHS)


def exponential_gaussian(prefix: str = "") -> Model:
    """An exponentially modified Gaussian: one of this area, convolved with exp(−x/tau)/tau.

    A positive tau puts the tail at higher x, and a negative one at lower x.
    """
    return _lopsided("exponential_gaussian", prefix, "emg(x - centre, sigma, tau)", "sigma")


def doniach(prefix: str = "") -> Model:
    """A Doniach–Šunjić line: cos(πα/2 + (1 − α)·arctan u)/(1 + u²)^((1 − α)/2), of this amplitude.

    Here u = (x − centre)/hwhm, and α is the asymmetry, within (−1, 1). A positive one puts the tail
    at lower x, and a negative one gives the mirror image. The area is infinite.
    """
    u, alpha = "(x - centre)/abs(hwhm)", "abs(asymmetry)"
    shape = (
        f"(1 + ({u})^2)^(({alpha} - 1)/2)*cos(pi/2*asymmetry + (1 - {alpha})*arctan({u}))"
        f"/cos(pi/2*asymmetry/(2 - {alpha}))^(2 - {alpha})"
    )
    derived = {"height": "amplitude", "fwhm": f"fwhm_of({_centred(shape)}, hwhm)"}
    return curve("doniach", f"amplitude*{shape}", prefix, {"asymmetry": (-1.0, 1.0)}, **derived)


def fano(prefix: str = "") -> Model:
    """A Fano resonance: amplitude·(u + q)²/(1 + u²), where u = 2·(x − centre)/width.

    Far from the centre it tends to the amplitude. That is bounded at zero, because with a baseline
    a negative one would only give the same curves again.
    """
    formula = "amplitude*(2*(x - centre)/abs(width) + q)^2/(1 + (2*(x - centre)/width)^2)"
    return curve("fano", formula, prefix, {"amplitude": POSITIVE})


def _peak(
    name: str,
    prefix: str,
    by: By,
    shape: str,
    area: str,
    bounds: Bounds | None = None,
    **widths: str,
) -> Model:
    """From a `shape` of unit height, and the `area` of that."""
    if by not in ("height", "area"):
        raise ValueError(f'by must be "height" or "area", not {by!r}')
    size = "amplitude" if by == "height" else "area"
    formula = f"{size}*{shape}".replace("*1/", "/")
    if by == "area":
        return curve(name, f"{formula}/({area})", prefix, bounds, height=f"area/({area})", **widths)
    return curve(name, formula, prefix, bounds, height=size, area=f"{size}*{area}", **widths)


def _lopsided(
    name: str, prefix: str, shape: str, width: str, bounds: Bounds | None = None
) -> Model:
    """From a `shape` of unit area and about this `width`, whose maximum has no formula."""
    arguments = f"({_centred(shape)}, {width})"
    derived = {"height": f"area*height_of{arguments}", "fwhm": f"fwhm_of{arguments}"}
    return curve(name, f"area*{shape}", prefix, bounds, **derived)


def _centred(shape: str) -> str:
    return shape.replace("x - centre", "x")
