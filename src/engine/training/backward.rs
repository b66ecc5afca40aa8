//! The loss, and the way back through [`Network::forward`]. `d_x` is the loss's gradient with respect to `x`.

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::parameters::{Gradients, Parameters};
use crate::engine::batch::Batch;
use crate::engine::cpu::attention_gradient::Attention;
use crate::engine::cpu::{PackedMatrix, gradients, with_values};
use crate::engine::network::EMBEDDINGS;
use crate::engine::ops::{Linear, RmsNorm};
use crate::engine::rope::Rotation;
use crate::engine::{Network, Precision};

pub struct Pass<'a> {
    pub network: &'a Network,
    pub parameters: &'a Parameters,
    pub precision: Precision,
}

impl Pass<'_> {
    /// Each output row's loss. The gradient of `weight` times their sum is added to `sums`, if given.
    pub fn run(&self, batch: &Batch, targets: &[u32], weight: f32, sums: Option<&mut Gradients>) -> Result<Vec<f32>> {
        let (network, config) = (self.network, self.network.config());
        let mut traces = Vec::new();
        let last = network.forward(
            batch,
            network.new_cache(batch.blocks())?.as_mut(),
            sums.is_some().then_some(&mut traces),
        )?;
        let last = last.context("no example has a response")?;
        let normed = network.final_norm.forward(&last)?;
        let mut scores = network.head().forward(&normed)?.flatten_all()?.to_vec1()?;
        let losses = gradients::cross_entropy(&mut scores, targets, weight);
        let Some(sums) = sums else { return Ok(losses) };

        let mut d_hidden = vec![0.0; last.elem_count()];
        let d_normed = self.linear(network.head(), &normed, &scores, sums)?;
        drop(scores);
        self.norm(&network.final_norm, &last, &d_normed, &mut d_hidden, sums)?;

        let rotation = Rotation::new(&network.frequencies, &batch.positions);
        let inverse = rotation.inverse();
        for (index, (layer, trace)) in network.layers.iter().zip(traces).enumerate().rev() {
            let d_activated = self.linear(&layer.down, &trace.activated, &d_hidden, sums)?;
            let d_gate_up = with_values(&trace.gate_up, |x| gradients::swiglu(x, config.intermediate, &d_activated))?;
            let d_input = self.linear(&layer.gate_up, &trace.feed_forward_input, &d_gate_up, sums)?;
            self.norm(&layer.feed_forward_norm, &trace.middle, &d_input, &mut d_hidden, sums)?;

            let mut d_attended = self.linear(&layer.attention_out, &trace.attended, &d_hidden, sums)?;
            if index + 1 == config.layers {
                let to_all_rows = |d_outputs: &[f32]| scatter(d_outputs, &batch.outputs, batch.tokens.len());
                (d_hidden, d_attended) = (to_all_rows(&d_hidden), to_all_rows(&d_attended));
            }
            let d_qkv = with_values(&trace.qkv, |qkv| {
                let window = config.windows[index];
                Attention { config, window, qkv, rotation: &rotation, inverse: &inverse }.backward(batch, &d_attended)
            })?;
            let d_input = self.linear(&layer.query_key_value, &trace.attention_input, &d_qkv, sums)?;
            self.norm(&layer.attention_norm, &trace.input, &d_input, &mut d_hidden, sums)?;
        }
        self.parameters.add_gradient(sums, &format!("{EMBEDDINGS}.weight"), || {
            scatter(&d_hidden, &batch.tokens, config.vocabulary)
        });
        Ok(losses)
    }

    /// Returns the gradient of `x`.
    fn linear(&self, linear: &Linear, x: &Tensor, d_out: &[f32], sums: &mut Gradients) -> Result<Vec<f32>> {
        let (projection, rows) = (&linear.projection, x.dim(0)?);
        let (inputs, outputs) = (projection.inputs, d_out.len() / rows);
        // A weight's gradient is a sum over the rows, which bf16 takes in pairs.
        let (padded, zeros) = (rows.next_multiple_of(2), vec![0.0; inputs]);
        let by_input = with_values(x, |x: &[f32]| {
            let rows: Vec<_> = x.chunks(inputs).chain([&zeros[..]]).take(padded).collect();
            PackedMatrix::from_columns(&rows, self.precision)
        })?;
        let by_output = gradients::transpose(d_out, outputs, padded);
        let mut rest = &by_output[..];
        for (name, width) in &projection.parts {
            let own = rest.split_off(..width * padded).context("the parts make up the outputs")?;
            self.parameters.add_gradient(sums, &format!("{name}.weight"), || by_input.multiply(own));
            if projection.bias {
                let sum_of_each = || own.chunks(padded).map(|row| row.iter().sum()).collect();
                self.parameters.add_gradient(sums, &format!("{name}.bias"), sum_of_each);
            }
        }
        Ok(PackedMatrix::from_columns(&self.parameters.rows(projection)?, self.precision).multiply(d_out))
    }

    /// Adds the gradient of `x` to `d_x`, which is also the way along the residual connection.
    fn norm(&self, norm: &RmsNorm, x: &Tensor, d_out: &[f32], d_x: &mut [f32], sums: &mut Gradients) -> Result<()> {
        let (name, config) = (format!("{}.weight", norm.name), self.network.config());
        let weight = self.parameters.values(&name, &[config.hidden])?;
        let d_weight = with_values(x, |x| gradients::rms_norm(x, weight, config.norm_epsilon, d_out, d_x))?;
        self.parameters.add_gradient(sums, &name, || d_weight);
        Ok(())
    }
}

/// A matrix of `height` rows, with each row of `values` added at its place.
fn scatter(values: &[f32], places: &[u32], height: usize) -> Vec<f32> {
    let width = values.len() / places.len();
    let mut out = vec![0.0; height * width];
    for (row, &place) in values.chunks(width).zip(places) {
        out[place as usize * width..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    out
}
