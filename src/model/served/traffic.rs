//! When a request may go, and to which replica.
//!
//! Each replica has a window of open requests, which halves when it is overloaded and grows back by one for each
//! window of replies. A request goes to the emptiest one.

use std::num::NonZeroU64;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::model::ModelError;

/// Where a server goes on refusing and names no wait.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A replica is given up after this long, which is over the minute that providers count by, and this many failures.
const LONGEST_OUTAGE: Duration = Duration::from_secs(75);
const FAILURES_TO_GIVE_UP: u32 = 5;
/// A replica that fails at once would look the emptiest, so after this many in a row it is passed over for a while.
const FAILURES_TO_BENCH: u32 = 3;
const BENCH: Duration = Duration::from_secs(10);
/// Timers fire late. This much may be made up, so that high rates are reached.
const SLACK: Duration = Duration::from_millis(5);

/// The user's limits, over all replicas.
#[derive(Clone, Copy)]
pub struct Limits {
    pub concurrency: usize,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
}

/// What an exchange showed of the replica.
#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Sound,
    /// It refused for the rate of requests, perhaps with a time to wait.
    Throttling(Option<Duration>),
    Overloaded,
    Failing,
    Unreachable,
}

pub struct Traffic {
    limits: Limits,
    lanes: Mutex<Vec<Lane>>,
    /// When the limits let the next request go. Its lock is the queue: first come, first served.
    next_start: tokio::sync::Mutex<Instant>,
    changed: Notify,
    /// Why no more requests may go.
    stopped: OnceLock<ModelError>,
}

#[derive(Clone)]
struct Lane {
    open: usize,
    window: f64,
    last_used: Instant,
    last_cut: Instant,
    paused_until: Instant,
    benched_until: Instant,
    /// Since the last sound exchange.
    failures: u32,
    pause: Duration,
    failing_since: Option<Instant>,
}

/// Leave to send one request.
pub struct Turn<'a> {
    traffic: &'a Traffic,
    pub replica: usize,
    pub started: Instant,
}

impl Traffic {
    pub fn new(replicas: usize, limits: Limits) -> Self {
        let now = Instant::now();
        let lane = Lane {
            open: 0,
            window: limits.concurrency.div_ceil(replicas) as f64,
            last_used: now,
            last_cut: now,
            paused_until: now,
            benched_until: now,
            failures: 0,
            pause: Duration::ZERO,
            failing_since: None,
        };
        Self {
            limits,
            lanes: vec![lane; replicas].into(),
            next_start: now.into(),
            changed: Notify::new(),
            stopped: OnceLock::new(),
        }
    }

    fn lanes(&self) -> MutexGuard<'_, Vec<Lane>> {
        self.lanes.lock().expect("nothing panics with the lanes open")
    }

    pub async fn turn(&self, tokens: usize) -> Result<Turn<'_>, ModelError> {
        let mut next_start = self.next_start.lock().await;
        let turn = loop {
            if let Some(error) = self.stopped.get() {
                return Err(error.clone());
            }
            match if *next_start > Instant::now() { Err(Some(*next_start)) } else { self.take_turn() } {
                Ok(turn) => break turn,
                Err(Some(time)) => drop(timeout_at(time, self.changed.notified()).await),
                Err(None) => self.changed.notified().await,
            }
        };
        let minutes = |used: usize, limit: Option<NonZeroU64>| limit.map_or(0.0, |it| used as f64 / it.get() as f64);
        let minutes = minutes(1, self.limits.requests_per_minute).max(minutes(tokens, self.limits.tokens_per_minute));
        *next_start = (*next_start).max(turn.started - SLACK) + Duration::from_secs_f64(60.0 * minutes.min(1.0));
        Ok(turn)
    }

    /// Fails every request that waits, and all later ones.
    pub fn stop(&self, error: &ModelError) {
        let _ = self.stopped.set(error.clone());
        self.changed.notify_one();
    }

    /// If no replica has room, the time at which one might without any reply coming.
    fn take_turn(&self) -> Result<Turn<'_>, Option<Instant>> {
        let (mut lanes, now) = (self.lanes(), Instant::now());
        let has_room = lanes.iter().map(|lane| lane.open).sum::<usize>() < self.limits.concurrency;
        let all_benched = lanes.iter().all(|lane| lane.benched_until > now);
        let from =
            |lane: &Lane| if all_benched { lane.paused_until } else { lane.paused_until.max(lane.benched_until) };
        let free =
            lanes.iter().enumerate().filter(|(_, it)| has_room && from(it) <= now && it.open < it.window as usize);
        let Some((replica, _)) = free.min_by_key(|(_, lane)| (lane.open, lane.last_used)) else {
            return Err(lanes.iter().map(from).filter(|time| *time > now).min());
        };
        lanes[replica].open += 1;
        lanes[replica].last_used = now;
        Ok(Turn { traffic: self, replica, started: now })
    }

    pub fn has_sound_replica(&self) -> bool {
        self.lanes().iter().any(|lane| lane.benched_until <= Instant::now())
    }

    /// Whether every replica has done nothing but fail for so long that waiting is no use.
    pub fn is_out(&self) -> bool {
        let is_long = |lane: &Lane| lane.failing_since.is_some_and(|since| since.elapsed() > LONGEST_OUTAGE);
        self.lanes().iter().all(|lane| lane.failures >= FAILURES_TO_GIVE_UP && is_long(lane))
    }
}

impl Turn<'_> {
    pub fn end(self, health: Health) {
        let (mut lanes, now) = (self.traffic.lanes(), Instant::now());
        let widest = self.traffic.limits.concurrency.div_ceil(lanes.len()) as f64;
        let lane = &mut lanes[self.replica];
        // Requests that were sent together fail together, and count as one sign.
        if matches!(health, Health::Throttling(_) | Health::Overloaded) && self.started >= lane.last_cut {
            (lane.window, lane.last_cut) = ((lane.window / 2.0).max(1.0), now);
            if health == Health::Throttling(None) {
                lane.paused_until = lane.paused_until.max(now + lane.pause);
                lane.pause = (2 * lane.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            }
        }
        if health == Health::Sound {
            lane.window = (lane.window + 1.0 / lane.window).min(widest);
            (lane.failures, lane.pause, lane.failing_since, lane.benched_until) = (0, Duration::ZERO, None, now);
            return;
        }
        lane.failures += 1;
        lane.failing_since.get_or_insert(now);
        if let Health::Throttling(wait) = health {
            lane.paused_until = lane.paused_until.max(now + wait.unwrap_or_default());
        } else if lane.failures >= FAILURES_TO_BENCH || health == Health::Unreachable {
            lane.benched_until = now + BENCH;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.traffic.lanes()[self.replica].open -= 1;
        self.traffic.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_given_up_only_when_every_replica_has_long_done_nothing_but_fail() {
        let traffic = Traffic::new(2, Limits { concurrency: 2, requests_per_minute: None, tokens_per_minute: None });
        let end = |replica: usize, health: Health| {
            traffic.lanes()[replica].open += 1;
            Turn { traffic: &traffic, replica, started: Instant::now() }.end(health);
        };
        for _ in 0..FAILURES_TO_GIVE_UP {
            end(0, Health::Throttling(None));
            end(1, Health::Overloaded);
        }
        assert!(!traffic.is_out());
        for lane in traffic.lanes().iter_mut() {
            lane.failing_since = lane.failing_since.map(|since| since - LONGEST_OUTAGE);
        }
        assert!(traffic.is_out());
        end(1, Health::Sound);
        assert!(!traffic.is_out());
    }
}
