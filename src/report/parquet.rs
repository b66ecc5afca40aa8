//! Flat records as a Parquet file.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use parquet::basic::Compression;
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Map, Value};

/// Of text, in a row group. It bounds the memory.
const GROUP_BYTES: usize = 32 << 20;

/// The columns are the first record's fields. All may be null, and a list or an object is stored as JSON text.
pub struct Writer<'a> {
    out: &'a mut dyn Write,
    /// The fields that are not text, each with its Parquet type.
    types: &'a [(&'a str, &'a str)],
    /// It writes to memory, which is emptied into `out` after each row group.
    file: Option<SerializedFileWriter<Vec<u8>>>,
    columns: Vec<Vec<Value>>,
    bytes: usize,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut dyn Write, types: &'a [(&'a str, &'a str)]) -> Self {
        Self { out, types, file: None, columns: Vec::new(), bytes: 0 }
    }

    pub fn row(&mut self, fields: Map<String, Value>) -> Result<()> {
        if self.file.is_none() {
            let column = |name: &String| match self.types.iter().find(|(known, _)| known == name) {
                Some((_, kind)) => format!("optional {kind} {name};"),
                None => format!("optional binary {name} (STRING);"),
            };
            let schema =
                parse_message_type(&format!("message trial {{ {} }}", String::from_iter(fields.keys().map(column))))?;
            let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
            self.file = Some(SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties))?);
            self.columns = vec![Vec::new(); fields.len()];
        }
        for (column, value) in self.columns.iter_mut().zip(fields.into_values()) {
            let value = if value.is_array() || value.is_object() { value.to_string().into() } else { value };
            self.bytes += size_of::<Value>() + value.as_str().map_or(0, str::len);
            column.push(value);
        }
        if self.bytes > GROUP_BYTES { self.write_group() } else { Ok(()) }
    }

    fn write_group(&mut self) -> Result<()> {
        let Some(file) = self.file.as_mut().filter(|_| self.bytes > 0) else { return Ok(()) };
        let mut group = file.next_row_group()?;
        for values in self.columns.iter_mut().map(std::mem::take) {
            let mut column = group.next_column()?.context("the schema has every field")?;
            let levels: Vec<_> = values.iter().map(|value| i16::from(!value.is_null())).collect();
            let levels = Some(&levels[..]);
            match column.untyped() {
                ColumnWriter::BoolColumnWriter(writer) => {
                    writer.write_batch(&Vec::from_iter(values.iter().filter_map(Value::as_bool)), levels, None)
                }
                ColumnWriter::Int64ColumnWriter(writer) => {
                    let numbers = values.iter().filter_map(Value::as_u64).map(|it| it.try_into().unwrap_or(i64::MAX));
                    writer.write_batch(&Vec::from_iter(numbers), levels, None)
                }
                ColumnWriter::ByteArrayColumnWriter(writer) => {
                    let texts = values.iter().filter_map(Value::as_str).map(ByteArray::from);
                    writer.write_batch(&Vec::from_iter(texts), levels, None)
                }
                _ => unreachable!("no field has another type"),
            }?;
            column.close()?;
        }
        group.close()?;
        self.bytes = 0;
        Ok(self.out.write_all(&std::mem::take(file.inner_mut()))?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.write_group()?;
        Ok(self.out.write_all(&self.file.context("the run has no trials yet")?.into_inner()?)?)
    }
}
