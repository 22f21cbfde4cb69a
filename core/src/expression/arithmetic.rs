//! Arithmetic on decimals that is exact or fails. `rust_decimal`'s own operators round a result that does not fit.

use tickspool_wire::{Decimal, exact_decimal};

pub(super) fn add(left: Decimal, right: Decimal) -> Option<Decimal> {
    aligned(left, right, i128::checked_add)
}

pub(super) fn subtract(left: Decimal, right: Decimal) -> Option<Decimal> {
    aligned(left, right, i128::checked_sub)
}

/// The result has the sign of `left`, as it has for integers.
pub(super) fn remainder(left: Decimal, right: Decimal) -> Option<Decimal> {
    aligned(left, right, i128::checked_rem)
}

pub(super) fn multiply(left: Decimal, right: Decimal) -> Option<Decimal> {
    with_or_without_zeros(left, right, |left, right| {
        exact_decimal(left.mantissa().checked_mul(right.mantissa())?, left.scale() + right.scale())
    })
}

pub(super) fn divide(left: Decimal, right: Decimal) -> Option<Decimal> {
    left.checked_div(right).filter(|&quotient| multiply(quotient, right) == Some(left))
}

/// Applies an operator to the digits of both numbers, at the scale of the finer.
fn aligned(left: Decimal, right: Decimal, apply: fn(i128, i128) -> Option<i128>) -> Option<Decimal> {
    with_or_without_zeros(left, right, |left, right| {
        let scale = left.scale().max(right.scale());
        let digits = |number: Decimal| number.mantissa().checked_mul(10i128.pow(scale - number.scale()));
        exact_decimal(apply(digits(left)?, digits(right)?)?, scale)
    })
}

/// Trailing zeros must not decide whether a result overflows, but dropping them takes divisions, so that comes second.
fn with_or_without_zeros(
    left: Decimal,
    right: Decimal,
    compute: impl Fn(Decimal, Decimal) -> Option<Decimal>,
) -> Option<Decimal> {
    compute(left, right).or_else(|| compute(left.normalize(), right.normalize()))
}
