//! Hearing at once of a new wish or answer. It only saves time: whoever waits also looks again unasked.

use crate::error::Result;
use crate::fleet;
use crate::pg::Access;
use crate::plan::{Address, Plan};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub(super) const CHANNEL: &str = "reshard_wish";

pub struct Bell {
    rung: Arc<Notify>,
    _listening: AbortOnDropHandle<()>,
}

impl Bell {
    pub fn new(plan: &Plan) -> Self {
        let (rung, control) = (Arc::new(Notify::new()), plan.control.clone());
        let ringing = rung.clone();
        let listening = async move {
            if let Err(error) = listen(&control, ringing).await {
                tracing::debug!("listening for wishes: {error}");
            }
        };
        Self { rung, _listening: AbortOnDropHandle::new(tokio::spawn(listening)) }
    }

    /// Ends at once if it has rung since the last call.
    pub async fn wait(&self, longest: Duration) {
        drop(tokio::time::timeout(longest, self.rung.notified()).await);
    }
}

async fn listen(control: &Address, rung: Arc<Notify>) -> Result<()> {
    let (login, ringing) = (fleet::endpoint(control)?.log_in("reshard wishes", Access::Control).await?, rung.clone());
    let (client, _carrier) = login.into_client(move || ringing.notify_one()).await?;
    client.batch_execute(&format!("LISTEN {CHANNEL}")).await?;
    // It may have missed one until now.
    rung.notify_one();
    std::future::pending().await
}
