//! transformers' tokenizer classes: which one a folder gets, and the steps that it builds for itself.
//!
//! Such a class takes only the vocabulary, the merges and the post-processor from `tokenizer.json`.

use serde_json::Value;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, PreTokenizerWrapper, SplitDelimiterBehavior,
};

use super::definition::Definition;
use super::settings::Settings;

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const MISTRAL_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// `tokenizer.json` as it stands: `TokenizersBackend`, and any class that is not listed here.
    AsSaved,
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen3_5,
    Llama,
    CodeLlama,
    Gemma,
    Bert,
    Mpnet,
    Roberta,
}

const NAMES: [(&str, Class); 12] = [
    ("GPT2Tokenizer", Class::Gpt2),
    ("CodeGenTokenizer", Class::Gpt2),
    ("GPTNeoXTokenizer", Class::GptNeoX),
    ("Qwen2Tokenizer", Class::Qwen2),
    ("Qwen3_5Tokenizer", Class::Qwen3_5),
    ("LlamaTokenizer", Class::Llama),
    ("CodeLlamaTokenizer", Class::CodeLlama),
    ("GemmaTokenizer", Class::Gemma),
    ("BertTokenizer", Class::Bert),
    ("DistilBertTokenizer", Class::Bert),
    ("MPNetTokenizer", Class::Mpnet),
    ("RobertaTokenizer", Class::Roberta),
];

/// The model types whose class holds whatever class their files declare.
const IMPOSED: [(Class, &str); 3] = [
    (Class::Qwen2, "qwen2"),
    (Class::Qwen3_5, "qwen3_5 qwen3_5_moe qwen3_5_moe_text"),
    (
        Class::AsSaved,
        "ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe gpt_bigcode granite granitemoe \
         granitemoehybrid granitemoeshared internlm2 internlm3 jamba minicpm3 ministral ministral3 \
         mistral mistral3 mixtral modernbert modernbert-decoder nemotron olmo2 olmo3 persimmon phi3 \
         phimoe stablelm",
    ),
];

/// The model types whose class serves only where the files declare none.
const USUAL: [(Class, &str); 8] = [
    (Class::Bert, "bert distilbert"),
    (Class::Mpnet, "mpnet"),
    (Class::Roberta, "roberta"),
    (Class::Gpt2, "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2"),
    (Class::GptNeoX, "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv"),
    (Class::Qwen2, "qwen2_moe qwen3 qwen3_moe qwen3_next"),
    (Class::Qwen3_5, "qwen3_5_text"),
    (Class::Gemma, "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma"),
];

impl Class {
    /// As `AutoTokenizer` chooses. `config` is the tokenizer's, and `saved` the text of `tokenizer.json`.
    pub fn choose(
        declared: Option<&str>,
        model_type: Option<&str>,
        config: &Value,
        saved: Option<&str>,
    ) -> Self {
        let of_type = |table: &[(Self, &str)]| {
            let has = |types: &str| types.split(' ').any(|name| Some(name) == model_type);
            table.iter().find(|(_, types)| has(types)).map(|(class, _)| *class)
        };
        let declared = declared.map(|name| {
            let known = NAMES.iter().find(|(known, _)| *known == name.trim_end_matches("Fast"));
            known.map_or(Self::AsSaved, |(_, class)| *class)
        });
        let has_own_code =
            config["auto_map"].is_array() || config["auto_map"]["AutoTokenizer"].is_array();
        match (declared, of_type(&IMPOSED)) {
            (Some(class), _) if has_own_code => class,
            (_, Some(class)) => class,
            // DeepSeek and others declare Llama's class for a byte-level tokenizer.
            (Some(Self::Llama), _) if saved.is_some_and(|text| text.contains("\"ByteLevel\"")) => {
                Self::AsSaved
            }
            (Some(class), _) => class,
            // With no config to say otherwise, these two files are in the form that GPT-2 gave them.
            (None, _) if model_type.is_none() && saved.is_none() => Self::Gpt2,
            (None, _) => of_type(&USUAL).unwrap_or(Self::AsSaved),
        }
    }

    pub fn name(self) -> &'static str {
        let known = NAMES.iter().find(|(_, class)| *class == self);
        known.map_or("PreTrainedTokenizerFast", |(name, _)| name)
    }

    /// Whether the class can make a tokenizer of `vocab.json` and `merges.txt`.
    pub fn reads_merges(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Qwen3_5 | Self::Roberta)
    }

    /// Whether the class can make a tokenizer of `vocab.txt`.
    pub fn reads_word_pieces(self) -> bool {
        matches!(self, Self::Bert | Self::Mpnet)
    }

    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::AsSaved => &[],
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
            Self::Mpnet => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("cls_token", "<s>"),
                ("mask_token", "<mask>"),
            ],
            Self::Roberta => &[
                ("unk_token", "<unk>"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("cls_token", "<s>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
            ],
            Self::GptNeoX => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", "<|padding|>"),
            ],
            Self::Qwen2 | Self::Qwen3_5 => &[
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", END_OF_TEXT),
            ],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::CodeLlama => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("prefix_token", "▁<PRE>"),
                ("middle_token", "▁<MID>"),
                ("suffix_token", "▁<SUF>"),
                ("eot_token", "▁<EOT>"),
                ("fill_token", "<FILL_ME>"),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
        }
    }

    /// Puts the class's own steps in the place of the saved ones.
    pub fn rebuild(
        self,
        definition: &mut Definition,
        settings: &Settings,
    ) -> tokenizers::Result<()> {
        let Definition { normalizer, pre_tokenizer, model, decoder, .. } = definition;
        let (ModelWrapper::BPE(model), false) = (model, self == Self::AsSaved) else {
            return Ok(());
        };
        let is_byte_level = self.reads_merges();
        let adds_space = settings.config["add_prefix_space"].as_bool().unwrap_or(!is_byte_level);
        // The one departure from transformers 5. SmolLM2 and Phi-4 declare GPT-2's class and were trained
        // with further steps, which transformers 4 and every ONNX client keep.
        if self == Self::Gpt2
            && !adds_space
            && matches!(pre_tokenizer, Some(PreTokenizerWrapper::Sequence(_)))
        {
            return Ok(());
        }
        model.dropout = None;
        model.ignore_merges = false;
        model.fuse_unk = !is_byte_level;
        model.byte_fallback = !is_byte_level;
        let has_unknown = matches!(self, Self::CodeLlama | Self::Gemma);
        model.unk_token = settings.text_of("unk_token").filter(|_| has_unknown).map(str::to_owned);

        let bytes = ByteLevel::default().add_prefix_space(adds_space);
        let qwen = |words: &str| -> tokenizers::Result<_> {
            Ok(Some(Sequence::new(vec![split_into(words)?, bytes.use_regex(false).into()]).into()))
        };
        let scheme = match (adds_space, self == Self::Llama && settings.is_on("legacy")) {
            (false, _) => PrependScheme::Never,
            (true, true) => PrependScheme::Always,
            (true, false) => PrependScheme::First,
        };
        (*normalizer, *pre_tokenizer) = match self {
            Self::Qwen2 => (Some(NFC.into()), qwen(QWEN2_WORDS)?),
            Self::Qwen3_5 => (Some(NFC.into()), qwen(QWEN3_5_WORDS)?),
            Self::GptNeoX => (Some(NFC.into()), Some(bytes.into())),
            Self::Llama | Self::CodeLlama => {
                (None, Some(Metaspace::new('▁', scheme, false).into()))
            }
            Self::Gemma => (Some(Replace::new(" ", "▁")?.into()), None),
            _ => (None, Some(bytes.into())),
        };
        *decoder = Some(match self {
            Self::Llama => pieces_to_text(adds_space)?,
            Self::CodeLlama => pieces_to_text(true)?,
            Self::Gemma => pieces_to_text(false)?,
            _ => ByteLevel::default().into(),
        });
        Ok(())
    }

    /// Whether BOS and EOS go round a text, or `None` if the saved post-processor decides.
    pub fn frame(self, settings: &Settings, has_saved: bool) -> Option<[bool; 2]> {
        match self {
            Self::CodeLlama if !has_saved => {
                Some([settings.config["add_bos_token"] != false, settings.is_on("add_eos_token")])
            }
            _ if !has_saved => {
                Some(["add_bos_token", "add_eos_token"].map(|key| settings.is_on(key)))
            }
            Self::GptNeoX => Some([false, false]),
            Self::CodeLlama => Some([true, false]),
            _ => None,
        }
    }
}

/// What `fix_mistral_regex` asks for: Mistral's large tokenizers were published with a wrong pattern.
pub(super) fn fix_mistral_regex(definition: &mut Definition) -> tokenizers::Result<()> {
    if let Some(PreTokenizerWrapper::Sequence(steps)) = &mut definition.pre_tokenizer
        && let Some(first) = steps.as_mut().first_mut()
        && definition.model.get_vocab_size() > 100_000
    {
        *first = split_into(MISTRAL_WORDS)?;
    }
    Ok(())
}

fn split_into(words: &str) -> tokenizers::Result<PreTokenizerWrapper> {
    let words = SplitPattern::Regex(words.into());
    Ok(Split::new(words, SplitDelimiterBehavior::Isolated, false)?.into())
}

/// SentencePiece's decoder.
fn pieces_to_text(strips_space: bool) -> tokenizers::Result<DecoderWrapper> {
    let mut steps =
        vec![Replace::new("▁", " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    steps.extend(strips_space.then(|| Strip::new(' ', 1, 0).into()));
    Ok(tokenizers::decoders::sequence::Sequence::new(steps).into())
}
