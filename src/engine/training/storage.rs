//! A trainer's files: its whole state, to resume from, and the finished weights.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use half::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::Trainer;
use crate::engine::Precision;
use crate::engine::checkpoint::WEIGHTS;

const MOMENTS: &str = "moments/";
const NOTE: &str = "note";

impl Trainer {
    /// Saves all that training needs to go on, with a note of the caller's.
    pub fn save_state(&self, path: &Path, note: &[u8]) -> Result<()> {
        let matrices = self.parameters.weights.iter().chain(&self.parameters.adapters);
        let values = matrices.map(|(name, matrix)| (name.clone(), &matrix.values));
        let moments = self.optimiser.moments.iter().map(|(name, moments)| (format!("{MOMENTS}{name}"), moments));
        let mut tensors = vec![(NOTE.to_owned(), TensorView::new(Dtype::U8, vec![note.len()], note)?)];
        for (name, values) in values.chain(moments) {
            tensors.push((name, TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(values))?));
        }
        write_whole(path, tensors)
    }

    /// The note of a saved state, without loading the rest.
    pub fn state_note(path: &Path) -> Result<Vec<u8>> {
        Ok(open(path)?.get(NOTE)?.data().to_vec())
    }

    /// Goes on from a state that was saved after `steps` updates by a trainer with the same setup.
    pub fn load_state(&mut self, path: &Path, steps: usize) -> Result<()> {
        // Opened anew for each tensor, so that the file's pages and their copy never add up.
        let read = |name: &str| anyhow::Ok(bytemuck::pod_collect_to_vec::<u8, f32>(open(path)?.get(name)?.data()));
        let saved: Vec<_> = open(path)?.tensors().into_iter().map(|(name, _)| name).collect();
        for (name, matrix) in self.parameters.weights.iter_mut().chain(&mut self.parameters.adapters) {
            let values = read(name)?;
            ensure!(values.len() == matrix.values.len(), "its {name} has another size");
            matrix.values = values;
            if let Some(moments) = saved.iter().find(|saved| saved.strip_prefix(MOMENTS) == Some(name)) {
                self.optimiser.moments.insert(name.clone(), read(moments)?);
            }
        }
        self.optimiser.steps = steps;
        Ok(())
    }

    /// Writes the weights into a model's folder, in the precision that they were trained in.
    pub fn save_weights(self, folder: &Path) -> Result<()> {
        drop(self.optimiser);
        let narrow = self.runtime.precision == Precision::Bf16;
        let bytes = |values: Vec<f32>| -> Vec<u8> {
            if narrow {
                values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect()
            } else {
                bytemuck::pod_collect_to_vec(&values)
            }
        };
        let stored: Vec<_> =
            self.parameters.weights.into_iter().map(|(name, it)| (name, it.shape, bytes(it.values))).collect();
        let dtype = if narrow { Dtype::BF16 } else { Dtype::F32 };
        let tensors =
            stored.iter().map(|(name, shape, bytes)| Ok((name.clone(), TensorView::new(dtype, shape.clone(), bytes)?)));
        write_whole(&folder.join(WEIGHTS), tensors.collect::<Result<_>>()?)
    }
}

fn open(path: &Path) -> Result<MmapedSafetensors> {
    // SAFETY: a state is replaced by renaming, and never rewritten in place.
    unsafe { MmapedSafetensors::new(path) }
        .with_context(|| format!("{} is damaged; delete it to start again", path.display()))
}

/// Replaces the file in one step, so that a full disk or a crash leaves the earlier one.
fn write_whole(path: &Path, tensors: Vec<(String, TensorView)>) -> Result<()> {
    let partial = path.with_extension("partial");
    let write = || {
        // The library writes a private temporary file, which a server under another account could not read.
        let usual_permissions = File::create(&partial)?.metadata()?.permissions();
        safetensors::serialize_to_file(tensors, Some(HashMap::from([("format".into(), "pt".into())])), &partial)?;
        fs::set_permissions(&partial, usual_permissions)?;
        File::options().write(true).open(&partial)?.sync_all()?;
        anyhow::Ok(fs::rename(&partial, path)?)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| {
        format!(
            "cannot write {}; the last checkpoint is kept, so make room and run the same command again",
            path.display()
        )
    })
}
