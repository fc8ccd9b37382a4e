"""How far rounding can move a result whose terms cancel: a running error analysis, to first order.

Rounding moves a term by at most `UNIT` of its size. So it moves a sum by `UNIT` times the sum of its absolute
terms, however small the sum is. Each formula is evaluated in float64, and carries that bound from step to
step. Those named after ops are `bounds` for `compare_with_pytorch`, which uses them only where terms cancel.
"""

import math
from dataclasses import dataclass

import torch

UNIT = 2.0**-24


@dataclass
class Inexact:
    value: torch.Tensor
    error: torch.Tensor

    def __add__(self, other):
        other = exact(other)
        terms = self.value.abs() + other.value.abs()
        return Inexact(self.value + other.value, self.error + other.error + UNIT * terms)

    def __sub__(self, other):
        return self + exact(other).each(torch.neg)

    def __mul__(self, other):
        other = exact(other)
        value = self.value * other.value
        carried = self.error * other.value.abs() + self.value.abs() * other.error
        return Inexact(value, carried + UNIT * value.abs())

    def __matmul__(self, other):
        left, right = self.value.abs(), other.value.abs()
        return Inexact(self.value @ other.value, (self.error + UNIT * left) @ right + left @ other.error)

    def each(self, linear):
        """A step that rounds nothing, such as a view."""
        return Inexact(linear(self.value), linear(self.error).abs())

    def sum(self, *dims):
        errors = self.error + UNIT * self.value.abs()
        return Inexact(self.value.sum(dims, keepdim=True), errors.sum(dims, keepdim=True))

    def through(self, value, slope):
        """A library's function, which is right to the last bit but one."""
        return Inexact(value, slope.abs() * self.error + 2 * UNIT * value.abs())

    def exp(self):
        # As a power of two, whose exponent is rounded first.
        return (self * 1.0).through(self.value.exp(), self.value.exp())

    def log(self):
        return self.through(self.value.log(), 1 / self.value)

    def stored_in(self, dtype):
        """Subnormals are evenly spaced, so their rounding does not shrink with them."""
        info = torch.finfo(dtype)
        return Inexact(self.value, self.error + info.eps / 2 * self.value.abs().clamp(min=info.tiny))

    @property
    def T(self):
        return self.each(lambda x: x.mT)


def exact(value):
    if isinstance(value, Inexact):
        return value
    value = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    return Inexact(value, torch.zeros_like(value))


def logits_of(x, weight):
    """A large logit's n partial sums are large too. Their roundings are independent, and add to sqrt(n)."""
    logits = x @ weight.T
    return Inexact(logits.value, logits.error + UNIT * x.value.shape[-1] ** 0.5 * logits.value.abs())


def less_its_mean(errors, weights):
    """The bound of x - sum(weights * x). An element's own error cancels as far as it has the weight."""
    shares = weights * errors
    return (1 - weights) * errors + (shares.sum(-1, keepdim=True) - shares).clamp(min=0)


def log_softmax(x):
    """(x - peak) - log(total), where the total is at least 1, and so its rounding is absolute."""
    value = x.value.log_softmax(-1)
    errors = (x.error + UNIT * value.abs()).where(value > -math.inf, 0)
    return Inexact(value.clamp(min=-1e30), less_its_mean(errors, value.exp()) + 2 * UNIT)


def softmax_gradient(weights, upstream):
    deviations = exact(upstream.value) - (weights * exact(upstream.value)).sum(-1)
    deviations.error += less_its_mean(upstream.error, weights.value)
    return weights * deviations


def named(**results):
    return {
        "output 0" if name == "output" else f"the gradient of {name}": result.error
        for name, result in results.items()
    }


def shaped_as(tensor, result):
    return result.each(lambda x: x.reshape(tensor.shape))


def softmax(upstream, /, input, dim, dtype=None):
    x, dy = (exact(tensor.movedim(dim, -1)) for tensor in (input, upstream))
    y = log_softmax(x).exp()
    results = {"output": y, "input": softmax_gradient(y, dy)}
    return named(**{name: result.each(lambda x: x.movedim(-1, dim)) for name, result in results.items()})


def attention(upstream, /, query, key, value):
    q, k, v, dy = map(exact, (query, key, value, upstream))
    scale = query.shape[-1] ** -0.5
    weights = log_softmax(logits_of(q, k) * scale).exp()
    dscores = softmax_gradient(weights, dy @ v.T) * scale
    return named(output=weights @ v, query=dscores @ k, key=dscores.T @ q, value=weights.T @ dy)


def lone_causal_query(upstream, /, query, key, value, scale, **_):
    """It sees one key, so its score's gradient is sum(dy * v) less itself. A GPU adds up in two orders."""
    group = query.shape[-3] // key.shape[-3]
    k, v = (x[..., :1, :].repeat_interleave(group, -3) for x in (key, value))
    total = (exact(upstream) * v).sum(-1)
    dproduct = (total - total) * (query.shape[-1] ** -0.5 if scale is None else scale)
    first = (dproduct * query).each(lambda x: x.unflatten(-3, (-1, group)).sum(-3)).stored_in(key.dtype)
    dk = first.each(lambda x: torch.nn.functional.pad(x, (0, 0, 0, key.shape[-2] - 1)))
    return named(query=(dproduct * k).stored_in(query.dtype), key=dk)


def class_loss(
    upstream, logits, target, weight, reduction, ignore_index, label_smoothing, softcap, z_loss, **_
):
    """The loss, and the gradient of the logits, which are [rows, classes]."""
    classes, target = logits.value.shape[-1], target.cpu().reshape(-1, 1)
    counted, weights = (
        (target != ignore_index).double(),
        exact(torch.ones(classes) if weight is None else weight),
    )
    is_target = (torch.arange(classes) == target) * counted
    shares = weights * is_target * (1 - label_smoothing) + weights * counted * (label_smoothing / classes)
    if softcap:
        ratios = logits * (1 / softcap)
        ratios = ratios.through(ratios.value.tanh(), 1 - ratios.value.tanh() ** 2)
        logits = ratios * softcap
    logs = log_softmax(logits)
    log_sums = (logits - logs).each(lambda x: x.gather(-1, logits.value.argmax(-1, keepdim=True)))
    scale, z_scale = (
        (1 / (weights.value * is_target).sum(), 1 / counted.sum()) if reduction == "mean" else (1, 1)
    )
    losses = (shares * logs).sum(-1) * -scale + log_sums * log_sums * (counted * z_loss * z_scale)
    factors = shares.sum(-1) * scale + log_sums * (counted * 2 * z_loss * z_scale)
    gradient = (logs.exp() * factors - shares * scale) * upstream.reshape(-1, 1)
    if softcap:
        gradient *= exact(1.0) - ratios * ratios
    return shaped_as(upstream, losses if reduction == "none" else losses.sum(0)), gradient


def cross_entropy(upstream, /, input, **options):
    by_class = input.movedim(min(1, input.dim() - 1), -1)
    loss, gradient = class_loss(upstream, exact(by_class.reshape(-1, by_class.shape[-1])), **options)
    gradient = shaped_as(by_class, gradient).each(lambda x: x.movedim(-1, min(1, input.dim() - 1)))
    return named(output=loss, input=gradient)


def rows_of(input):
    return exact(input.reshape(-1, input.shape[-1]))


def head_gradients(gradient, input, weight):
    """The logits' gradient is an operand of the products, and so is rounded to their dtype.

    Over the tokens those roundings average out, as in PyTorch, so only the subnormals' count there.
    """
    info = torch.finfo(input.dtype)
    by_token = Inexact(gradient.value, gradient.error + info.eps / 2 * info.tiny)
    dx = shaped_as(input, gradient.stored_in(input.dtype) @ exact(weight))
    return dx, by_token.T @ rows_of(input), by_token.sum(0).each(torch.flatten)


def linear_cross_entropy(upstream, /, input, linear_weight, linear_bias=None, **options):
    logits = logits_of(rows_of(input), exact(linear_weight))
    logits = logits if linear_bias is None else logits + linear_bias
    loss, gradient = class_loss(upstream, logits, **options)
    if input.itemsize == 2 and loss.value.dim() == 0:
        # A float32 loss shows the rounding of half-precision logits. The tokens' errors have either sign, and
        # in PyTorch's sum may cancel by luck. They are independent, so they add in squares.
        steps = exact(logits.value).stored_in(input.dtype).error
        slopes = class_loss(torch.ones_like(upstream), logits, **options)[1].value
        loss.error += (slopes.abs() * steps).sum(-1).norm()
    dx, dw, dbias = head_gradients(gradient, input, linear_weight)
    return named(output=loss, input=dx, linear_weight=dw, linear_bias=dbias)


def divergence(log_q, log_p, beta):
    """Each class's term, and its slopes in the student's and the teacher's log-probability."""
    q, p = log_q.exp(), log_p.exp()
    if beta == 0:
        return (terms := p * (log_p - log_q)), p * -1.0, terms
    if beta == 1:
        return (terms := q * (log_q - log_p)), terms, q * -1.0
    log_m = (p * beta + q * (1 - beta)).log()
    student, teacher = q * (1 - beta) * (log_q - log_m), p * beta * (log_p - log_m)
    return student + teacher, student, teacher


def linear_jsd(
    upstream, /, student_input, student_weight, teacher_input, teacher_weight, beta, labels, ignore_index,
    temperature, **_,
):  # fmt: skip
    heads = {"student": (student_input, student_weight), "teacher": (teacher_input, teacher_weight)}
    logs = [log_softmax(logits_of(rows_of(x), exact(w)) * (1 / temperature)) for x, w in heads.values()]
    terms, *slopes = divergence(*logs, beta)
    counted = torch.ones(len(terms.value)) if labels is None else labels.cpu() != ignore_index
    shares = counted.double().reshape(-1, 1) / counted.sum()
    results = {"output": shaped_as(upstream, (terms * shares).sum(0, 1))}
    for (model, head), log, slope in zip(heads.items(), logs, slopes, strict=True):
        gradient = (slope - log.exp() * slope.sum(-1)) * (shares * upstream.item() / temperature)
        results[f"{model}_input"], results[f"{model}_weight"], _ = head_gradients(gradient, *head)
    return named(**results)
