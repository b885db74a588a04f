//! The statistics file: safetensors, so that other tools can read it.
//!
//! The metadata key `ortq_statistics` holds a JSON header. `tokens` is all samples' ids in a row,
//! and `sites/NAME` is `[4, channels]`: minimum, maximum, mean and mean square.

use std::collections::{BTreeMap, HashMap};
use std::error::Error as StdError;
use std::io::Write;
use std::path::Path;

use ndarray::Array1;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use super::Statistics;
use crate::channels::ChannelFigures;
use crate::error::{Error, Result};

const HEADER_KEY: &str = "ortq_statistics";
const VERSION: u32 = 1;
const NOT_OURS: &str = "it is cut off or was not written by `ortq calibrate`";

type Reason = Box<dyn StdError>;

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    model_sha256: String,
    sample_lengths: Vec<usize>,
    sites: BTreeMap<String, SiteHeader>,
}

#[derive(Serialize, Deserialize)]
struct SiteHeader {
    tokens: u64,
    rank: usize,
    typical_peak: f32,
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(Reason) -> Error {
    move |reason| Error::StatisticsFile {
        action,
        path: path.to_owned(),
        reason: reason.to_string(),
    }
}

impl Statistics {
    /// Writes the file whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        let write = || -> Result<(), Reason> {
            let create = |path: &Path| std::fs::File::create_new(path);
            let mut file = tempfile::Builder::new().make_in(path.with_file_name("."), create)?;
            file.write_all(&self.encode()?)?;
            Ok(file.persist(path).map(drop).map_err(|failure| failure.error)?)
        };
        write().map_err(failed("write", path))
    }

    /// Reads a file that [`save`](Self::save) or `ortq calibrate` wrote.
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(Reason::from);
        bytes.and_then(|bytes| Self::decode(&bytes)).map_err(failed("read", path))
    }

    fn encode(&self) -> Result<Vec<u8>, Reason> {
        let site_header = |site: &ChannelFigures| SiteHeader {
            tokens: site.tokens,
            rank: site.rank,
            typical_peak: site.typical_peak,
        };
        let header = Header {
            version: VERSION,
            model_sha256: self.model_hash.clone(),
            sample_lengths: self.samples.iter().map(Vec::len).collect(),
            sites: self
                .sites
                .iter()
                .map(|(name, site)| (name.clone(), site_header(site)))
                .collect(),
        };
        let stacked = |site: &ChannelFigures| -> Vec<f32> {
            [&site.min, &site.max, &site.mean, &site.mean_square]
                .into_iter()
                .flatten()
                .copied()
                .collect()
        };
        let (tokens, figures) =
            (self.samples.concat(), self.sites.values().map(stacked).collect::<Vec<_>>());

        let ids = TensorView::new(Dtype::U32, vec![tokens.len()], bytemuck::cast_slice(&tokens))?;
        let mut tensors = vec![("tokens".to_owned(), ids)];
        for (name, values) in self.sites.keys().zip(&figures) {
            let view = TensorView::new(
                Dtype::F32,
                vec![4, values.len() / 4],
                bytemuck::cast_slice(values),
            )?;
            tensors.push((format!("sites/{name}"), view));
        }
        let metadata = HashMap::from([(HEADER_KEY.to_owned(), serde_json::to_string(&header)?)]);
        Ok(safetensors::serialize(tensors, Some(metadata))?)
    }

    fn decode(bytes: &[u8]) -> Result<Self, Reason> {
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(|_| NOT_OURS)?;
        let header =
            metadata.metadata().as_ref().and_then(|keys| keys.get(HEADER_KEY)).ok_or(NOT_OURS)?;
        let Versioned { version } = serde_json::from_str(header)?;
        if version != VERSION {
            return Err(
                format!("it has format version {version}, and this ortq reads {VERSION}").into()
            );
        }
        let header: Header = serde_json::from_str(header)?;
        let tensors = SafeTensors::deserialize(bytes)?;

        let tokens: Vec<u32> = bytemuck::pod_collect_to_vec(tensors.tensor("tokens")?.data());
        let mut rest = tokens.as_slice();
        let mut samples = Vec::new();
        for length in header.sample_lengths {
            samples.push(
                rest.split_off(..length).ok_or("it has fewer tokens than it lists")?.to_vec(),
            );
        }

        let mut sites = BTreeMap::new();
        for (name, SiteHeader { tokens, rank, typical_peak }) in header.sites {
            let view = tensors.tensor(&format!("sites/{name}"))?;
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(view.data());
            let is_sound = view.dtype() == Dtype::F32 && view.shape() == [4, values.len() / 4];
            if !is_sound || rank > 8 || !values.iter().all(|value| value.is_finite()) {
                return Err(format!("the figures of `{name}` are damaged").into());
            }
            let row = |index: usize| {
                Array1::from(values[index * values.len() / 4..][..values.len() / 4].to_vec())
            };
            let [min, max, mean, mean_square] = [0, 1, 2, 3].map(row);
            sites.insert(
                name,
                ChannelFigures { tokens, rank, min, max, mean, mean_square, typical_peak },
            );
        }
        Ok(Self { model_hash: header.model_sha256, samples, sites })
    }
}
