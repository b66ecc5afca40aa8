//! The flags that say how hard, and where, every model is driven.

use std::num::{NonZeroU64, NonZeroUsize};

use bytesize::ByteSize;
use injectbench::engine::{DeviceChoice, Precision};
use injectbench::model::{ModelSettings, Source};

#[derive(clap::Args)]
#[command(next_help_heading = "Models")]
pub struct ModelFlags {
    /// The most requests in progress at once [default: 8 for each server, 4096 embedded]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// Served: how often a failed request is sent again [default: 4]
    #[arg(long, value_name = "N")]
    retries: Option<usize>,
    /// Served: how long one request may take [default: 300]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<NonZeroU64>,
    /// Served: send no more requests than this
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<NonZeroU64>,
    /// Served: send no more tokens than this, counting each reply at its limit
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<NonZeroU64>,
    /// Served: a name that stands for the address, so that trials still count when the address changes
    #[arg(long, value_name = "NAME")]
    deployment: Option<String>,
    /// Embedded: cpu, cuda, cuda:N or metal [default: the GPU if built for one, else cpu]
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// Embedded: the arithmetic [default: bf16 for a bf16 checkpoint, else f32]
    #[arg(long, ignore_case = true)]
    precision: Option<Precision>,
    /// Embedded: the budget of the attention cache, such as 2GiB
    #[arg(long, value_name = "SIZE")]
    cache_memory: Option<ByteSize>,
}

impl ModelFlags {
    pub fn apply(&self, model: &mut ModelSettings) {
        model.concurrency = self.concurrency.or(model.concurrency);
        if let Ok(Source::Served { .. }) = Source::parse(&model.spec) {
            model.retries = self.retries.or(model.retries);
            model.timeout = self.timeout.or(model.timeout);
            model.requests_per_minute = self.requests_per_minute.or(model.requests_per_minute);
            model.tokens_per_minute = self.tokens_per_minute.or(model.tokens_per_minute);
            model.deployment = self.deployment.clone().or(model.deployment.take());
        } else {
            model.device = self.device.or(model.device);
            model.precision = self.precision.or(model.precision);
            model.cache_memory = self.cache_memory.or(model.cache_memory);
        }
    }
}
