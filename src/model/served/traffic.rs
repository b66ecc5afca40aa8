//! When a request may go, and to which replica.
//!
//! Each replica has a window of open requests, which halves when it is overloaded and grows back by one for each
//! window of replies. A request goes to the emptiest one.

use std::num::NonZeroU64;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

/// Where a server goes on refusing and names no wait.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Longer than the minute over which providers count.
pub const LONGEST_THROTTLING: Duration = Duration::from_secs(75);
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
    throttling_since: Option<Instant>,
    replies: usize,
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
            throttling_since: None,
            replies: 0,
        };
        Self { limits, lanes: vec![lane; replicas].into(), next_start: now.into(), changed: Notify::new() }
    }

    fn lanes(&self) -> MutexGuard<'_, Vec<Lane>> {
        self.lanes.lock().expect("nothing panics with the lanes open")
    }

    pub async fn turn(&self, tokens: usize) -> Turn<'_> {
        let mut next_start = self.next_start.lock().await;
        if *next_start > Instant::now() {
            sleep_until(*next_start).await;
        }
        let turn = loop {
            match self.take_turn() {
                Ok(turn) => break turn,
                Err(Some(time)) => drop(timeout_at(time, self.changed.notified()).await),
                Err(None) => self.changed.notified().await,
            }
        };
        let minutes = |used: usize, limit: Option<NonZeroU64>| limit.map_or(0.0, |it| used as f64 / it.get() as f64);
        let minutes = minutes(1, self.limits.requests_per_minute).max(minutes(tokens, self.limits.tokens_per_minute));
        *next_start = (*next_start).max(turn.started - SLACK) + Duration::from_secs_f64(60.0 * minutes.min(1.0));
        turn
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

    /// Whether every replica has done nothing but refuse for so long that waiting is no use.
    pub fn is_shut_out(&self) -> bool {
        self.lanes().iter().all(|lane| lane.throttling_since.is_some_and(|since| since.elapsed() > LONGEST_THROTTLING))
    }

    /// How many requests each replica has answered.
    pub fn replies(&self) -> Vec<usize> {
        self.lanes().iter().map(|lane| lane.replies).collect()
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
        match health {
            Health::Sound => {
                lane.window = (lane.window + 1.0 / lane.window).min(widest);
                (lane.failures, lane.pause, lane.throttling_since, lane.benched_until) = (0, Duration::ZERO, None, now);
                lane.replies += 1;
            }
            Health::Throttling(wait) => {
                lane.paused_until = lane.paused_until.max(now + wait.unwrap_or_default());
                lane.throttling_since.get_or_insert(now);
            }
            Health::Overloaded | Health::Failing | Health::Unreachable => {
                lane.failures += 1;
                if lane.failures >= FAILURES_TO_BENCH || health == Health::Unreachable {
                    lane.benched_until = now + BENCH;
                }
            }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.traffic.lanes()[self.replica].open -= 1;
        self.traffic.changed.notify_one();
    }
}
