//! The settings of a checkpoint that another tool has already quantized.

use std::path::Path;

use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::files;

/// The section of `config.json` that holds the settings.
pub(crate) const SECTION: &str = "quantization_config";

/// The files that held the settings before they moved into `config.json`, with the method of each.
pub(crate) const SETTINGS_FILES: [(&str, &str); 2] =
    [("quantize_config.json", "gptq"), ("quant_config.json", "awq")];

/// How a checkpoint's quantized weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quantization {
    /// The tool's format.
    pub method: QuantizationMethod,
    /// How many inputs share a scale; `None` where one group spans them all.
    pub group_size: Option<usize>,
}

/// A format of packed integer weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantizationMethod {
    /// AutoAWQ's GEMM layout, at 4 bits.
    Awq,
    /// GPTQ's original format, whose zero points are stored one too low.
    Gptq,
    /// GPTQModel's second format, whose zero points are stored as they are.
    GptqV2,
}

impl Quantization {
    pub(crate) fn read(config: &Fields, folder: &Path) -> Result<Option<Self>> {
        if let Some(settings) = config.section(SECTION)? {
            return Self::from_settings(&settings, "unnamed").map(Some);
        }
        for (file, method) in SETTINGS_FILES {
            let path = folder.join(file);
            if let Some(settings) = files::optional(&path, files::object)? {
                return Self::from_settings(&Fields::new(&path, settings), method).map(Some);
            }
        }
        Ok(None)
    }

    fn from_settings(settings: &Fields, default_method: &str) -> Result<Self> {
        use QuantizationMethod::{Awq, Gptq, GptqV2};

        // Each of these has an older and a newer name.
        let either = |first: &'static str, second: &'static str| {
            if settings.has(first) { first } else { second }
        };
        let lowercase =
            |field| Ok::<_, Error>(settings.get::<String>(field)?.map(|text| text.to_lowercase()));
        let (method, layout_field) =
            match lowercase("quant_method")?.as_deref().unwrap_or(default_method) {
                "awq" => (Awq, either("version", "format")),
                "gptq" => (Gptq, either("checkpoint_format", "format")),
                "fp8" => {
                    let problem =
                        "is \"fp8\", which is not supported; use the model's BF16 release";
                    return Err(settings.error("quant_method", problem));
                }
                _ => return Err(settings.unsupported("quant_method")),
            };
        let method = match (method, lowercase(layout_field)?.as_deref()) {
            (_, None) | (Awq, Some("gemm")) | (Gptq, Some("gptq")) => method,
            (Gptq, Some("gptq_v2")) => GptqV2,
            _ => return Err(settings.unsupported(layout_field)),
        };
        let bits = either("w_bit", "bits");
        if !matches!(
            (method, settings.get::<u8>(bits)?),
            (_, None | Some(4)) | (Gptq | GptqV2, Some(8))
        ) {
            return Err(settings.unsupported(bits));
        }
        if settings.get::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
            return Err(settings.unsupported("backend"));
        }
        settings.refuse(&["is_marlin_format", "rotation", "adapter"])?;
        let group_size = settings.get::<i64>(either("q_group_size", "group_size"))?.unwrap_or(128);
        Ok(Self { method, group_size: usize::try_from(group_size).ok().filter(|&size| size > 0) })
    }
}
