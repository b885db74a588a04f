//! Accepting connections, and letting them finish at the end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use ortq_runtime::CancelToken;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::app::App;
use crate::routes;
use crate::write_timeout::WriteTimeout;

/// How long a client may take over its headers, over its body or between two requests, and how
/// long it may block a write.
pub const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// More wait to be accepted. It is below the usual limit of 1,024 open files.
const MOST_CONNECTIONS: usize = 900;
/// At the end, how long clients get to read replies that are finished.
const LAST_READING: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

pub async fn serve(
    listener: std::net::TcpListener,
    app: Arc<App>,
    stop: &CancelToken,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let service = TowerToHyperService::new(routes::router(&app));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IO_TIMEOUT).max_buf_size(64 << 10);
    let connections = GracefulShutdown::new();
    while !stop.is_cancelled() && !app.jobs.is_closed() {
        if connections.count() >= MOST_CONNECTIONS {
            sleep(POLL).await;
            continue;
        }
        match timeout(POLL, listener.accept()).await {
            Ok(Ok((stream, _))) => {
                // A token should not wait for the next to fill a packet.
                let _ = stream.set_nodelay(true);
                let stream = TokioIo::new(WriteTimeout::new(stream, IO_TIMEOUT));
                let connection = http.serve_connection(stream, service.clone());
                tokio::spawn(connections.watch(connection));
            }
            // Out of files, say. That passes as clients leave.
            Ok(Err(_)) => sleep(POLL).await,
            Err(_) => {}
        }
    }
    drop(listener);
    let out_of_patience = async {
        let mut idle = Duration::ZERO;
        while idle < LAST_READING {
            sleep(POLL).await;
            idle = if app.is_idle() { idle + POLL } else { Duration::ZERO };
        }
    };
    tokio::select! {
        () = connections.shutdown() => {}
        () = out_of_patience => {}
    }
    Ok(())
}
