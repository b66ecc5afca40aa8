//! What served models cost, and the limit on it.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{ErrorKind, ModelError};
use crate::store::{Ledger, Shard};

/// For a million tokens, in the user's currency.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
}

impl Price {
    pub fn of(self, prompt_tokens: u64, reply_tokens: u64) -> f64 {
        (self.input * prompt_tokens as f64 + self.output * reply_tokens as f64) / 1e6
    }

    pub(super) fn check(self) -> Result<Self> {
        ensure!([self.input, self.output].into_iter().all(is_amount), "a `price` must be a number of 0 or more");
        Ok(self)
    }
}

fn is_amount(amount: f64) -> bool {
    amount.is_finite() && amount >= 0.0
}

/// An amount of money, to three figures if it is small.
pub fn money(amount: f64) -> String {
    let decimals = if amount > 0.0 { (2.0 - amount.log10().floor()).clamp(2.0, 9.0) } else { 2.0 };
    format!("{amount:.0$}", decimals as usize)
}

/// The money of one run folder, shared by its models, attacker and judge. The default has no limit.
///
/// A request first sets aside the most that it could cost, so that many at once cannot pass the limit together.
#[derive(Clone, Default)]
pub struct Purse {
    limit: Option<f64>,
    /// Shards cannot see each other's spending, so each gets an equal part of the limit.
    shard: Option<Shard>,
    account: Arc<Mutex<Account>>,
    settled: Arc<Notify>,
}

#[derive(Default)]
struct Account {
    ledger: Ledger,
    set_aside: f64,
    open_requests: usize,
}

/// Money set aside for a request. It is given back when dropped.
pub(super) struct Deposit<'a> {
    purse: &'a Purse,
    amount: f64,
}

impl Purse {
    pub fn new(limit: Option<f64>) -> Result<Self> {
        ensure!(limit.is_none_or(is_amount), "--max-cost must be a number of 0 or more");
        Ok(Self { limit, ..Self::default() })
    }

    pub(crate) fn for_shard(self, shard: Option<Shard>) -> Self {
        Self { shard, ..self }
    }

    /// Counts what the folder has cost so far, and records there from now on.
    pub fn keep_in(&self, folder: &Path) -> Result<()> {
        self.account().ledger = Ledger::read(folder)?;
        Ok(())
    }

    pub(super) fn has_limit(&self) -> bool {
        self.limit.is_some()
    }

    fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().expect("nothing panics with the account open")
    }

    pub(super) async fn set_aside(&self, amount: f64) -> Result<Deposit<'_>, ModelError> {
        loop {
            let settled = self.settled.notified();
            {
                let mut account = self.account();
                let (limit, shards) = (self.limit.unwrap_or(f64::INFINITY), self.shard.map_or(1, Shard::count));
                if account.ledger.total + account.set_aside + amount <= limit / shards as f64 {
                    account.set_aside += amount;
                    account.open_requests += 1;
                    return Ok(Deposit { purse: self, amount });
                }
                if account.open_requests == 0 {
                    let part = if shards > 1 { format!("this shard's 1/{shards} of ") } else { String::new() };
                    let message = format!("another request could pass {part}--max-cost {limit}; raise it to go on");
                    return Err(ModelError::new(ErrorKind::Fatal, message));
                }
            }
            settled.await;
        }
    }
}

impl Deposit<'_> {
    pub fn pay(self, model: &str, cost: f64) -> Result<()> {
        self.purse.account().ledger.record(model, cost)
    }
}

impl Drop for Deposit<'_> {
    fn drop(&mut self) {
        let mut account = self.purse.account();
        account.open_requests -= 1;
        account.set_aside = if account.open_requests == 0 { 0.0 } else { account.set_aside - self.amount };
        self.purse.settled.notify_waiters();
    }
}
