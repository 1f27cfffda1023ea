"""One file a model: its equations, and plain JAX below them."""

import dataclasses

from popest_jax.errors import InputError, unknown
from popest_jax.register.data.spec import Spec, SpecLike, as_spec
from popest_jax.register.models.base import Model
from popest_jax.register.models.cjs import CJS
from popest_jax.register.models.multistate import Multistate
from popest_jax.register.models.recovery import Recovery
from popest_jax.register.models.register import RegisterModel
from popest_jax.register.models.uncertain import Uncertain

MODELS: dict[str, type[Model]] = {
    model.name: model for model in (RegisterModel, CJS, Multistate, Recovery, Uncertain)
}


def model_and_spec(spec: SpecLike, model: Model | str | None = None) -> tuple[Model, Spec]:
    """The model that is given, or else the one that the spec names; and the spec, checked against it."""
    if not isinstance(model, Model | str | None):
        raise InputError(f"model must be a name or an instance of register.Model, not {model!r}.")
    named = {} if model is None else {"model": model if isinstance(model, str) else model.name}
    spec = dataclasses.replace(as_spec(spec, **named), **named)
    if not isinstance(model, Model):
        if spec.model not in MODELS:
            raise unknown("model", spec.model, MODELS)
        model = MODELS[spec.model]()
    if spec.is_register != (model.reads == "person-years"):
        remedy = "Remove registers" if spec.is_register else 'Name the registers, as in registers = ["job"]'
        raise InputError(f"A {spec.model} model is for {model.reads}. {remedy}.")
    model = model.given(spec)
    model.check(spec)
    for name in spec.formulas.keys() - model.regressions().keys():
        raise unknown("formula", name, model.regressions(), "[formulas]")
    return model, spec
