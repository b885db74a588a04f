//! The one thread that runs models. They take turns, since each pass uses every core.

use std::collections::HashMap;
use std::time::Instant;

use ortq_runtime::{Encoder, Request, Scheduler, Ticket, Update};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use crate::metrics::Metrics;

pub enum Job {
    Generate(Generate),
    /// Short work for the encoder of this index.
    Encode(usize, Box<dyn FnOnce(&mut Encoder) + Send>),
}

/// The replies to one HTTP request.
pub struct Generate {
    pub scheduler: usize,
    pub requests: Vec<Request>,
    pub places: OwnedSemaphorePermit,
    pub received: Instant,
    /// Told first whether all the requests are sound.
    pub accepted: oneshot::Sender<ortq_runtime::Result<()>>,
    /// Gets each update with the index of its request. Dropping the receiver cancels them all.
    /// So does leaving half of the channel unread.
    pub updates: mpsc::Sender<(usize, Update)>,
}

#[derive(Default)]
pub struct Engine {
    schedulers: Vec<(Scheduler, HashMap<Ticket, Client>)>,
    encoders: Vec<Encoder>,
}

struct Client {
    index: usize,
    updates: mpsc::Sender<(usize, Update)>,
    /// `None` after the first token.
    received: Option<Instant>,
    _place: Option<OwnedSemaphorePermit>,
}

impl Engine {
    pub fn add_scheduler(&mut self, scheduler: Scheduler) -> usize {
        self.schedulers.push((scheduler, HashMap::new()));
        self.schedulers.len() - 1
    }

    pub fn add_encoder(&mut self, encoder: Encoder) -> usize {
        self.encoders.push(encoder);
        self.encoders.len() - 1
    }

    /// Until every sender is gone.
    pub fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Job>, metrics: &Metrics) {
        loop {
            if self.schedulers.iter().all(|(scheduler, _)| scheduler.is_idle()) {
                let Some(job) = inbox.blocking_recv() else { return };
                self.take(job);
            }
            // Only those that are here now, so that a stream of short jobs cannot hold up a step.
            for _ in 0..inbox.len() {
                inbox.try_recv().into_iter().for_each(|job| self.take(job));
            }
            for (scheduler, clients) in &mut self.schedulers {
                step(scheduler, clients, metrics);
            }
            let sum = |count: fn(&Scheduler) -> usize| {
                self.schedulers.iter().map(|(scheduler, _)| count(scheduler) as i64).sum()
            };
            metrics.running.set(sum(Scheduler::running));
            metrics.waiting.set(sum(Scheduler::waiting));
        }
    }

    fn take(&mut self, job: Job) {
        match job {
            Job::Encode(index, work) => work(&mut self.encoders[index]),
            Job::Generate(mut job) => {
                let (scheduler, clients) = &mut self.schedulers[job.scheduler];
                let submit = |(index, request)| {
                    let client = Client {
                        index,
                        updates: job.updates.clone(),
                        received: Some(job.received),
                        _place: job.places.split(1),
                    };
                    clients.insert(scheduler.submit(request)?, client);
                    Ok(())
                };
                // On a refusal the route hangs up, which cancels those before it.
                let _ =
                    job.accepted.send(job.requests.into_iter().enumerate().try_for_each(submit));
            }
        }
    }
}

fn step(scheduler: &mut Scheduler, clients: &mut HashMap<Ticket, Client>, metrics: &Metrics) {
    // A channel that is half full has a client that reads too slowly. The other half takes this step.
    let is_abandoned = |updates: &mpsc::Sender<_>| {
        updates.is_closed() || updates.capacity() < updates.max_capacity() / 2
    };
    for (ticket, _) in clients.extract_if(|_, client| is_abandoned(&client.updates)) {
        scheduler.cancel(ticket);
        metrics.abandoned.inc();
    }
    for (ticket, update) in scheduler.step() {
        let Some(client) = clients.get_mut(&ticket) else { continue };
        let (index, updates) = (client.index, client.updates.clone());
        match &update {
            Update::Token(..) => metrics.count_token(client.received.take()),
            Update::Finished(reply) => metrics.count_prompt(reply),
            _ => {}
        }
        // The place is free before the client hears, and so before it asks again.
        if matches!(update, Update::Finished(_) | Update::Failed(_)) {
            clients.remove(&ticket);
        }
        let _ = updates.try_send((index, update));
    }
}
