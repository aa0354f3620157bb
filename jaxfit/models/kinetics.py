"""Models that are given by differential equations."""

from collections.abc import Mapping, Sequence

from jaxfit.backend.integration import import_diffrax
from jaxfit.fitting.model import Model
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.forms import Formula


def ode(
    rates: Mapping[str, str | float],
    initial: Mapping[str, str | float],
    observe: str | Sequence[str] | None = None,
    prefix: str = "",
) -> Model:
    """The solution of d(state)/dx = rate from x = 0, stiff or not. It needs `jaxfit[ode]`.

    Args:
        rates: An expression for each state, in the states, the parameters and the time x.
        initial: A number for each state, or an expression in the parameters.
        observe: The states, or expressions in them, that were measured. By default all were.
            The model has a row for each, or the shape of x if there is only one.

    Examples:
        >>> chain = jf.models.ode({"A": "-k1*A", "B": "k1*A - k2*B"}, initial={"A": "a0", "B": 0})
        >>> chain.parameters
        ('k1', 'k2', 'a0')
    """
    import_diffrax()
    if not (isinstance(rates, Mapping) and isinstance(initial, Mapping) and rates):
        raise TypeError('rates and initial must be mappings by state, such as {"A": "-k*A"}')
    observed = (
        [*rates] if observe is None else [observe] if isinstance(observe, str) else [*observe]
    )
    for state in rates:
        if Expression(state).names != (state,) or state == "x":
            raise ValueError(f"a state cannot be called {state!r}")
    for text in observed:
        if rates.keys().isdisjoint(Expression(text).names):
            raise ValueError(f"observe has {text!r}, but the states are {', '.join(rates)}")
    if not observed:
        raise ValueError("observe must name at least one state")

    def written(formulas: Mapping[str, str | float]) -> str:
        return ", ".join(f"{name}: {Expression(str(f)).text}" for name, f in formulas.items())

    outputs = ", ".join(observed)
    expression = Expression(f"ode(x, {{{written(rates)}}}, {{{written(initial)}}}, {outputs})")
    if "t" in expression.names:
        raise ValueError("t would be fitted as a parameter: call the time x")
    states = tuple((name, str(rate), str(initial[name])) for name, rate in rates.items())
    caption = f"[{outputs}]" if observed[1:] else outputs
    form = Formula(expression, ("x",), "ode", caption=caption, states=states, outputs=(*observed,))
    return Model(form, prefix=prefix)
