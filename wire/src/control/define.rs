//! Macros that turn one description of a type into the type and its four codecs.
//!
//! A field reads `BER-tag "JSON key" name: Type = default`. BER goes through `Field`, JSON through serde.

macro_rules! sequences {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($tag:literal $key:literal $field:ident: $type:ty $(= $default:expr)?,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        pub struct $name {$(
            #[doc = concat!("`", $key, "`, tag ", $tag, $(", by default `", stringify!($default), "`",)? ".")]
            #[serde(rename = $key, skip_serializing_if = "Field::is_omitted")]
            pub $field: $type,
        )*}

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: sequences!(@default $($default)?),)* }
            }
        }

        impl Sequence for $name {
            fn write_fields(&self, _out: &mut Vec<u8>) {
                $(self.$field.write($tag, _out);)*
            }
        }

        impl Field for $name {
            fn write(&self, tag: u8, out: &mut Vec<u8>) {
                constructed_field(tag, out, |out| self.write_fields(out));
            }

            fn read(element: Element<'_>) -> Result<Self, DecodeError> {
                let mut _value = Self::default();
                element.for_each_child(|_child| {
                    $(if _child.tag() == Some($tag) {
                        _value.$field = Field::read(_child)?;
                    })*
                    Ok(())
                })?;
                Ok(_value)
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}

macro_rules! choices {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($tag:literal $key:literal $variant:ident($type:ty),)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {$(
            #[doc = concat!("`", $key, "`, tag ", $tag, ".")]
            #[serde(rename = $key)]
            $variant($type),
        )*}

        impl Field for $name {
            fn write(&self, tag: u8, out: &mut Vec<u8>) {
                constructed_field(tag, out, |out| match self {
                    $(Self::$variant(value) => value.write($tag, out),)*
                });
            }

            fn read(element: Element<'_>) -> Result<Self, DecodeError> {
                let mut chosen = None;
                element.for_each_child(|child| {
                    $(if child.tag() == Some($tag) {
                        chosen = Some(Self::$variant(Field::read(child)?));
                    })*
                    Ok(())
                })?;
                chosen.ok_or(NO_CHOICE)
            }
        }
    )*};
}

macro_rules! enumerations {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$attribute:meta])* $key:literal $variant:ident = $number:literal,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {$(
            #[doc = concat!("`", $key, "`.")]
            #[serde(rename = $key)]
            $(#[$attribute])*
            $variant = $number,
        )*}

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $key,)*
                })
            }
        }

        impl Field for $name {
            fn write(&self, tag: u8, out: &mut Vec<u8>) {
                (*self as i32).write(tag, out);
            }

            fn read(element: Element<'_>) -> Result<Self, DecodeError> {
                match i32::read(element)? {
                    $($number => Ok(Self::$variant),)*
                    _ => Err(DecodeError::Ber(concat!("an unknown ", stringify!($name)))),
                }
            }
        }
    )*};
}

pub(super) use {choices, enumerations, sequences};
