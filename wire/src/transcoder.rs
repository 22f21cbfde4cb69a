//! Rewrites a message's data into another format: the slow paths.

use crate::message::check_data;
use crate::{
    Compression, DATA_BYTES_MAX, Decompressor, ExpandError, Features, Format, MessageError, Properties, PropertyStyle,
    Value, write_properties,
};

/// Added properties may take a message this far over [`DATA_BYTES_MAX`]. It still fits an event.
const EXTRA_BYTES_MAX: usize = 1 << 20;
/// A scratch buffer that has grown beyond this is freed rather than reused.
const SCRATCH_BYTES_KEPT: usize = 1 << 20;

/// Rewrites application data into a scratch buffer of its own, which each result borrows.
#[derive(Debug, Default)]
pub struct Transcoder {
    decompressor: Decompressor,
    /// Holds data whose properties were compressed, while they are rewritten.
    expanded: Vec<u8>,
    output: Vec<u8>,
}

impl Transcoder {
    /// A transcoder that holds no memory yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Removes any compression and checks the result. The property style stays.
    pub fn expand(&mut self, format: Format, data: &[u8]) -> Result<(Format, &[u8]), MessageError> {
        self.release();
        let clear = if format.hides_properties() { 0 } else { Properties::parse(data, format.style)?.area_len() };
        self.output.extend_from_slice(&data[..clear]);
        self.decompressor.expand(format.compression, &data[clear..], &mut self.output)?;
        if format.compression != Compression::None && self.output.len() > DATA_BYTES_MAX {
            return Err(ExpandError::TooLarge.into());
        }
        let format = Format { compression: Compression::None, ..format };
        check_data(format, &self.output)?;
        Ok((format, &self.output))
    }

    /// Makes the data readable by a client or broker with the features `reader`, and sets the `extra` properties, which
    /// replace any of the same names. Pass [`Features::ALL`] to add properties only.
    ///
    /// The payload stays compressed if the reader can take that. Skip the call if there is nothing to add and the
    /// data [is readable](Format::is_readable_by) already.
    pub fn rewrite(
        &mut self,
        mut format: Format,
        data: &[u8],
        reader: &Features,
        extra: &[(&str, Value<'_>)],
    ) -> Result<(Format, &[u8]), MessageError> {
        self.release();
        let mut data = data;
        if format.hides_properties() {
            self.decompressor.expand(format.compression, data, &mut self.expanded)?;
            (data, format.compression) = (&self.expanded, Compression::None);
        }
        let properties = Properties::parse(data, format.style)?;
        properties.validate()?;
        let payload = &data[properties.area_len()..];

        let extra = extra.iter().map(|&(name, value)| (name.as_bytes(), value));
        let kept = properties.iter().filter(|(name, _)| extra.clone().all(|(added, _)| added != *name));
        let style = if reader.new_properties { PropertyStyle::New } else { PropertyStyle::Old };
        let style = write_properties(&mut self.output, style, kept.chain(extra.clone()))?;

        let mut result = Format { style, ..format };
        if result.hides_properties() || !result.is_readable_by(reader) {
            self.decompressor.expand(format.compression, payload, &mut self.output)?;
            result.compression = Compression::None;
        } else {
            self.output.extend_from_slice(payload);
        }
        if self.output.len() > DATA_BYTES_MAX + EXTRA_BYTES_MAX {
            return Err(MessageError::TooLarge(self.output.len()));
        }
        check_data(result, &self.output)?;
        Ok((result, &self.output))
    }

    /// Frees what one large message left behind. Every other method starts with this.
    pub fn release(&mut self) {
        for buffer in [&mut self.expanded, &mut self.output] {
            buffer.clear();
            if buffer.capacity() > SCRATCH_BYTES_KEPT {
                *buffer = Vec::new();
            }
        }
    }
}
