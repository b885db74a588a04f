//! Rotary position embeddings (RoPE), in both spellings: `rope_theta` with `rope_scaling`, and
//! transformers 5's `rope_parameters`.

use crate::error::Result;
use crate::fields::{Dimension, Fields};
use crate::files::known_size;

const BASE: &str = "rope_theta";
pub(crate) const SHARE: &str = "partial_rotary_factor";
pub(crate) const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const OLDER: &str = "rope_scaling";
pub(crate) const NEWER: &str = "rope_parameters";
const GLOBAL: &str = "full_attention";
const LOCAL: &str = "sliding_attention";

/// How positions turn the channels of queries and keys.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Theta: the frequencies fall from 1 towards its reciprocal.
    pub base: f64,
    /// How many channels of each head are turned. It is even.
    pub width: usize,
    /// How many of the `width / 2` pairs move at all. The slower ones stand still in Gemma 4.
    pub moving_pairs: usize,
    /// How the frequencies are changed for contexts longer than the one first trained on.
    pub scaling: Option<RopeScaling>,
}

/// A way of stretching RoPE, with transformers' defaults filled in.
///
/// An exporter must compute every one, so a new variant should break its `match`.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    /// Every frequency is divided alike.
    Linear {
        /// The divisor.
        factor: f64,
    },
    /// Llama 3.1's: slow frequencies are divided, fast ones kept, and those between blended.
    Llama3 {
        /// The divisor of the slow frequencies.
        factor: f64,
        /// A frequency that turns fewer times than this over the original context is slow.
        slow_turns: f64,
        /// One that turns more times than this is fast.
        fast_turns: f64,
        /// The context first trained on, in tokens.
        original_context: f64,
    },
    /// YaRN: as Llama 3.1's, but blended by channel, and with larger attention scores.
    Yarn {
        /// The divisor of the slow frequencies.
        factor: f64,
        /// A frequency that turns fewer times than this over the original context is slow.
        slow_turns: f64,
        /// One that turns more times than this is fast.
        fast_turns: f64,
        /// The context first trained on, in tokens.
        original_context: f64,
        /// Whether the blend starts and ends at whole channels.
        truncate: bool,
        /// The factor on both cosine and sine.
        attention_factor: f64,
    },
    /// LongRoPE: a divisor for each frequency, from one of two lists.
    LongRope {
        /// For a text within the original context.
        short_factors: Vec<f32>,
        /// For every position of a longer text.
        long_factors: Vec<f32>,
        /// The context first trained on, in tokens.
        original_context: usize,
        /// The factor on both cosine and sine.
        attention_factor: f64,
    },
}

#[derive(PartialEq)]
enum Kind {
    Plain,
    Linear,
    Llama3,
    Yarn,
    LongRope,
    Proportional,
}

impl Rope {
    /// That of an architecture whose layers all share one. One that always turns whole heads clears
    /// `may_be_partial`.
    pub fn read(
        config: &Fields,
        head_size: usize,
        default_base: f64,
        may_be_partial: bool,
    ) -> Result<Self> {
        let section = Section::shared(config)?;
        if section.own.has(GLOBAL) || section.own.has(LOCAL) {
            return Err(config.error(NEWER, "differs by layer, which this architecture's cannot"));
        }
        let width = if may_be_partial { section.partial_width(head_size)? } else { head_size };
        section.rope(BASE, default_base, head_size, width)
    }

    /// Ministral 3's `beta` and original context: a query is multiplied by
    /// `1 + beta * ln(1 + floor(position / original context))`.
    pub fn query_growth(config: &Fields) -> Result<(f64, usize)> {
        let section = Section::shared(config)?;
        Ok((section.own.require("llama_4_scaling_beta")?, section.original_context()?))
    }

    /// That of the layers that attend to everything, in an architecture that has one for each kind
    /// of layer, as Gemma 3 does.
    pub fn read_global(config: &Fields, head_size: usize, default_base: f64) -> Result<Self> {
        let mut section = Section::of_layers(config, GLOBAL)?;
        if let Some(older) = config.section(OLDER)? {
            let is_scaled = older.get::<String>("type")?.is_some_and(|name| name != "default");
            if is_scaled && !older.has("rope_type") {
                let problem = "is obeyed by transformers 4 and ignored by 5; name it `rope_type`";
                return Err(older.error("type", problem));
            }
            section.own = older.over(section.own);
        }
        section.rope(BASE, default_base, head_size, head_size)
    }

    /// That of the sliding-window layers in such an architecture.
    pub fn read_local(config: &Fields, head_size: usize, default_base: f64) -> Result<Self> {
        let section = Section::of_layers(config, LOCAL)?;
        // The cache is filled again at the global layers' switch only.
        if section.kind()? == Kind::LongRope {
            return Err(section.own.unsupported(section.kind_key()));
        }
        section.rope("rope_local_base_freq", default_base, head_size, head_size)
    }

    /// That of an encoder's global or local layers, as in ModernBERT: `base_key` is the older name
    /// of their base, and an older `rope_scaling` holds for both kinds.
    pub fn read_by_layer(
        config: &Fields,
        head_size: usize,
        is_local: bool,
        base_key: &str,
        default_base: f64,
    ) -> Result<Self> {
        let mut section = Section::of_layers(config, if is_local { LOCAL } else { GLOBAL })?;
        if let Some(older) = config.section(OLDER)? {
            section.own = older.over(section.own);
        }
        section.rope(base_key, default_base, head_size, head_size)
    }
}

/// LongRoPE's original context. Other tools' graphs need it too, whatever else their config holds.
pub(crate) fn switch(config: &Fields) -> Option<usize> {
    let section = Section::find_global(config).ok()?;
    (section.kind().ok()? == Kind::LongRope).then(|| section.original_context().ok())?
}

/// Returns YaRN's `factor` times its original context. Qwen's model cards add YaRN to a config
/// without raising `max_position_embeddings`, which transformers does not enforce.
pub(crate) fn compute_yarn_context(config: &Fields) -> Option<usize> {
    let section = Section::find_global(config).ok()?;
    if section.kind().ok()? != Kind::Yarn {
        return None;
    }
    let context = section.growth().ok()? * section.original_context().ok()? as f64;
    known_size(&(context.round() as u64).into())
}

/// One set of RoPE parameters, with the config that completes it. Keys that its kind does not use
/// have no effect.
struct Section<'a, 'b> {
    config: &'b Fields<'a>,
    own: Fields<'a>,
    /// Whether it is for one kind of layer only.
    by_layer: bool,
}

impl<'a, 'b> Section<'a, 'b> {
    fn shared(config: &'b Fields<'a>) -> Result<Self> {
        let older = config.section(OLDER)?.filter(|scaling| !scaling.is_empty());
        let own = older.or(config.section(NEWER)?).unwrap_or_else(|| config.empty_section());
        Ok(Self { config, own, by_layer: false })
    }

    /// The section of the layers that attend to everything, in any architecture.
    fn find_global(config: &'b Fields<'a>) -> Result<Self> {
        let section = Self::shared(config)?;
        if section.own.has(GLOBAL) { Self::of_layers(config, GLOBAL) } else { Ok(section) }
    }

    fn of_layers(config: &'b Fields<'a>, layers: &str) -> Result<Self> {
        let own = config.section(NEWER)?.map(|all| all.section(layers)).transpose()?.flatten();
        Ok(Self { config, own: own.unwrap_or_else(|| config.empty_section()), by_layer: true })
    }

    /// Whichever gives `partial_rotary_factor`.
    fn sharing(&self) -> &Fields<'a> {
        if self.own.has(SHARE) { &self.own } else { self.config }
    }

    fn partial_width(&self, head_size: usize) -> Result<usize> {
        self.config.skip(SHARE);
        let width = (head_size as f64 * self.sharing().positive(SHARE, 1.0)?) as usize;
        if width == 0 || width > head_size || !width.is_multiple_of(2) {
            return Err(self.sharing().unsupported(SHARE));
        }
        Ok(width)
    }

    fn rope(&self, base_key: &str, base: f64, head_size: usize, width: usize) -> Result<Rope> {
        let base = match self.own.optional_positive(BASE)? {
            Some(own) => own,
            None => self.config.positive(base_key, base)?,
        };
        let plain = Rope { base, width, moving_pairs: width / 2, scaling: None };
        let scaling = match self.kind()? {
            Kind::Plain => return Ok(plain),
            Kind::Proportional => {
                let share = self.own.positive(SHARE, 1.0)?.min(1.0);
                let moving_pairs = (share * head_size as f64) as usize / 2;
                let scaling =
                    Some(RopeScaling::Linear { factor: self.own.positive("factor", 1.0)? });
                return Ok(Rope { width: head_size, moving_pairs, scaling, ..plain });
            }
            // transformers' scaled kinds obey the share even where attention cannot, and then fail.
            _ if self.partial_width(head_size)? != width => {
                return Err(self.sharing().unsupported(SHARE));
            }
            Kind::Linear => RopeScaling::Linear { factor: required(&self.own, "factor")? },
            Kind::Llama3 => self.llama3()?,
            Kind::Yarn => self.yarn()?,
            Kind::LongRope => self.long_rope(width / 2)?,
        };
        Ok(Rope { scaling: Some(scaling), ..plain })
    }

    fn kind_key(&self) -> &'static str {
        if self.own.has("rope_type") { "rope_type" } else { "type" }
    }

    fn kind(&self) -> Result<Kind> {
        let is_phi3 = self.config.get::<String>("model_type")?.is_some_and(|name| name == "phi3");
        Ok(match self.own.get::<String>(self.kind_key())?.as_deref() {
            None | Some("default") => Kind::Plain,
            Some("linear") => Kind::Linear,
            Some("llama3") => Kind::Llama3,
            Some("proportional") if self.by_layer => Kind::Proportional,
            Some("longrope" | "su") => Kind::LongRope,
            // The first Phi-3 configs gave LongRoPE this name.
            Some("yarn") if self.own.has("long_factor") && (is_phi3 || !self.own.has("factor")) => {
                Kind::LongRope
            }
            Some("yarn") => Kind::Yarn,
            Some(_) => return Err(self.own.unsupported(self.kind_key())),
        })
    }

    fn context(&self) -> Result<f64> {
        required(self.config, self.config.key(Dimension::Context))
    }

    /// A top-level value wins, but for a kind of layer. Without any, it is the whole context.
    fn original_context(&self) -> Result<usize> {
        let outer =
            if self.by_layer { None } else { self.config.optional_positive(ORIGINAL_CONTEXT)? };
        let given = outer.or(self.own.optional_positive(ORIGINAL_CONTEXT)?);
        Ok(given.map_or_else(|| self.context(), Ok)?.max(1.0) as usize)
    }

    /// `factor`, or else by how much the context has grown.
    fn growth(&self) -> Result<f64> {
        match self.own.optional_positive("factor")? {
            Some(factor) => Ok(factor),
            None => Ok(self.context()? / self.original_context()? as f64),
        }
    }

    fn llama3(&self) -> Result<RopeScaling> {
        let slow_turns = required(&self.own, "low_freq_factor")?;
        let fast_turns = required(&self.own, "high_freq_factor")?;
        if fast_turns < slow_turns {
            return Err(self.own.error("high_freq_factor", "is below `low_freq_factor`"));
        }
        Ok(RopeScaling::Llama3 {
            original_context: self.original_context()? as f64,
            factor: required(&self.own, "factor")?,
            slow_turns,
            fast_turns,
        })
    }

    fn yarn(&self) -> Result<RopeScaling> {
        let own = &self.own;
        // For these keys 0 stands for none.
        let nonzero = |field| match own.get::<f64>(field)? {
            Some(0.0) => Ok(None),
            _ => own.optional_positive(field),
        };
        let factor = self.growth()?;
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(rotated), Some(all)) => magnitude(rotated) / magnitude(all),
            _ => magnitude(1.0),
        };
        Ok(RopeScaling::Yarn {
            factor,
            original_context: self.original_context()? as f64,
            fast_turns: nonzero("beta_fast")?.unwrap_or(32.0),
            slow_turns: nonzero("beta_slow")?.unwrap_or(1.0),
            // transformers does not look for this key in the section of a kind of layer.
            truncate: self.by_layer || own.flag("truncate", !own.has("truncate"))?,
            attention_factor: own.positive("attention_factor", usual)?,
        })
    }

    fn long_rope(&self, pairs: usize) -> Result<RopeScaling> {
        let original_context = self.original_context()?;
        let factors = |field: &str| {
            let factors: Vec<f32> = self.own.require(field)?;
            if factors.len() != pairs || factors.iter().any(|&factor| factor <= 0.0) {
                return Err(self.own.error(field, format!("must list {pairs} positive numbers")));
            }
            Ok(factors)
        };
        let (short_factors, long_factors) = (factors("short_factor")?, factors("long_factor")?);
        let growth = self.growth()?.max(1.0);
        let usual = (1.0 + growth.ln() / (original_context.max(2) as f64).ln()).sqrt();
        let attention_factor = self.own.positive("attention_factor", usual)?;
        Ok(RopeScaling::LongRope {
            short_factors,
            long_factors,
            original_context,
            attention_factor,
        })
    }
}

fn required(fields: &Fields, field: &str) -> Result<f64> {
    fields.optional_positive(field)?.ok_or_else(|| fields.error(field, "is missing"))
}
