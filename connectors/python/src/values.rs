//! Payloads and properties, between Python's types and the protocol's.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyFloat, PyInt, PyMemoryView, PyString, PyType};
use tickspool_client::Value;
use tickspool_wire::{DecimalText, parse_decimal};

use crate::errors::{InvalidError, PropertyTypeError};

fn decimal_type(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static DECIMAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    DECIMAL.import(py, "decimal", "Decimal")
}

/// Copies a mutable buffer, so that it cannot change while it is read. Anything else stays as it is.
pub(crate) fn frozen(object: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    let is_mutable = object.is_exact_instance_of::<PyByteArray>() || object.is_exact_instance_of::<PyMemoryView>();
    if is_mutable { object.py().get_type::<PyBytes>().call1((object,)) } else { Ok(object) }
}

pub(crate) fn bytes_of<'a>(what: &str, object: &'a Bound<'_, PyAny>) -> PyResult<&'a [u8]> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        Ok(bytes.as_bytes())
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_str().map(str::as_bytes)
    } else {
        Err(PropertyTypeError::new_err(format!("{what} must be bytes or str, not {}", object.get_type().name()?)))
    }
}

pub(crate) fn property_of<'a>(
    name: &'a Bound<'_, PyAny>,
    value: &'a Bound<'_, PyAny>,
) -> PyResult<(&'a str, Value<'a>)> {
    let Ok(name) = name.cast::<PyString>() else {
        return Err(PropertyTypeError::new_err(format!("a property's name must be a str, not {}", name.repr()?)));
    };
    let name = name.to_str()?;
    let out_of_range = |limit| InvalidError::new_err(format!("the property {name:?} is {value}, which is not {limit}"));
    let integer = || value.extract().map(Value::Int64).map_err(|_| out_of_range("a 64-bit integer"));
    let value = if let Ok(text) = value.cast::<PyString>() {
        Value::String(text.to_str()?.as_bytes())
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if value.is_instance_of::<PyInt>() {
        integer()?
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Value::Binary(bytes.as_bytes())
    } else if value.is_instance(decimal_type(value.py())?)? {
        let decimal = parse_decimal(value.str()?.to_str()?.as_bytes());
        Value::Decimal(decimal.ok_or_else(|| out_of_range("a number of at most 28 digits"))?)
    } else if let Ok(flag) = value.extract() {
        // These two are NumPy's.
        Value::Bool(flag)
    } else if value.hasattr("__index__")? {
        integer()?
    } else {
        let advice = match value.is_instance_of::<PyFloat>() {
            true => "a float is not exact, so give a decimal.Decimal, such as Decimal(\"101.25\")",
            false => "it must be a str, int, bool, bytes or decimal.Decimal",
        };
        let kind = value.get_type().name()?;
        return Err(PropertyTypeError::new_err(format!("the property {name:?} is of type {kind}; {advice}")));
    };
    Ok((name, value))
}

/// A char is one byte, as in BlazingMQ's SDK, and a string that is not UTF-8 stays bytes.
pub(crate) fn to_python(py: Python<'_>, value: Value<'_>) -> PyResult<Py<PyAny>> {
    match value {
        Value::Bool(flag) => flag.into_py_any(py),
        Value::Char(byte) => PyBytes::new(py, &[byte as u8]).into_py_any(py),
        Value::Short(_) | Value::Int32(_) | Value::Int64(_) => value.as_i64().into_py_any(py),
        Value::Decimal(decimal) => decimal_type(py)?.call1((DecimalText::new(decimal).as_str(),)).map(Bound::unbind),
        Value::String(bytes) | Value::Binary(bytes) => match value.as_str() {
            Some(text) => text.into_py_any(py),
            None => PyBytes::new(py, bytes).into_py_any(py),
        },
    }
}
