//! Gives a model new values, and writes it in the form that it was read from.

use std::path::Path;

use hone_graph::Format;
use hone_io::{IoContext, write_atomically};
use serde_json::Value as Json;

use crate::architecture::rotary::CONSTANTS;
use crate::family::Naming;
use crate::folder::{CONFIG, WEIGHTS};
use crate::tensors::Tensor;
use crate::{Checkpoint, Error, Result, gguf, safetensors};

pub(crate) fn write_json(path: &Path, json: &Json) -> Result<()> {
    Ok(write_atomically(path, format!("{json:#}\n").as_bytes())?)
}

impl Checkpoint {
    /// Replaces the values of one of the graph's weights. `format` is a float format.
    pub fn set_values(&mut self, name: &str, format: Format, values: Vec<f32>) {
        for weight in self.graph.weights.iter_mut().filter(|weight| weight.name == name) {
            weight.format = format;
        }
        if let Some(tensor) = self.tensors.by_name.get_mut(name) {
            *tensor = Tensor::holding(format, tensor.dims.clone(), values);
        }
    }

    pub(crate) fn naming(&self) -> Result<Naming> {
        let own = self.body.origin.as_ref().map(|origin| origin.mapped.naming);
        own.map_or_else(|| Ok(Naming::of_gguf(&self.body.settings(&self.tensors)?)), Ok)
    }

    /// Writes a model without adapters as a folder that `transformers` loads. Quantized weights become F16.
    pub fn write_folder(&self, folder: &Path) -> Result<()> {
        let Some(origin) = self.body.origin.as_ref().filter(|_| !self.has_adapters()) else {
            return Err(Error::Unsupported(format!("writing {} as a folder", self.name)));
        };
        let (settings, naming, mut tensors) =
            (self.body.settings(&self.tensors)?, self.naming()?, self.tensors.clone());
        for tensor in tensors.by_name.values_mut().filter(|tensor| !tensor.format.is_float()) {
            *tensor = tensor.clone().converted(Format::F16);
        }
        let place = |name: &str| {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder)).doing("create", folder).map(|()| path)
        };
        for (name, path) in &origin.side_files {
            write_atomically(&place(name)?, &std::fs::read(path).doing("read", path)?)?;
        }
        for dense in &self.embedding.dense {
            let take =
                |part| Some((format!("linear.{part}"), tensors.by_name.remove(&format!("{}.{part}", dense.name))?));
            let own = ["weight", "bias"].into_iter().filter_map(take).collect();
            safetensors::write(&place(&format!("{}/{WEIGHTS}", dense.folder))?, own, &[])?;
        }
        let names = tensors.by_name.keys().filter(|name| !CONSTANTS.contains(&&name[..]));
        let named = names.map(|name| naming.in_folder(&settings, name, &tensors)).collect::<Result<Vec<_>>>()?.concat();
        let dtype = match named.iter().max_by_key(|(_, tensor)| tensor.rows() * tensor.columns()).map(|(_, t)| t.format)
        {
            Some(Format::Bf16) => "bfloat16",
            Some(Format::F16) => "float16",
            _ => "float32",
        };
        safetensors::write(&place(WEIGHTS)?, named, &origin.other_parts)?;
        let mut config = origin.config.clone();
        for part in ["", "/text_config"] {
            if let Some(fields) = config.pointer_mut(part).and_then(Json::as_object_mut) {
                fields.shift_remove("quantization_config");
                fields
                    .iter_mut()
                    .filter(|(key, _)| key.ends_with("dtype") && !key.contains("ssm"))
                    .for_each(|(_, old)| *old = dtype.into());
            }
        }
        write_json(&place(CONFIG)?, &config)
    }

    /// Writes a model without adapters as a GGUF file, with each tensor in the format that it has.
    pub fn write_gguf(&self, path: &Path) -> Result<()> {
        let (tensors, mut metadata) = (self.tensor_list()?, self.gguf_metadata()?);
        let share =
            |format: &Format| tensors.iter().filter(|t| t.format == *format).map(|t| t.shape.values()).sum::<usize>();
        gguf::set_file_type(&mut metadata, Format::ALL.into_iter().max_by_key(share).unwrap_or(Format::F32));
        let mut writer = gguf::Writer::create(path, &metadata, &tensors)?;
        tensors.iter().try_for_each(|tensor| writer.write_tensor(&self.tensors.read(&tensor.name)?))?;
        writer.finish()
    }
}
