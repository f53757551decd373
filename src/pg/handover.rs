//! Giving a connection that has logged in to `tokio-postgres` or `sqlx`. Each wants to do the start-up
//! itself, so its first message is dropped, and answered with a welcome.

use super::login::Login;
use super::wire::Socket;
use crate::error::{Error, Result};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{Connection, PgConnection};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::UnixListener;
use tokio_postgres::config::SslMode;
use tokio_postgres::{AsyncMessage, Client, Config, NoTls};
use tokio_util::task::AbortOnDropHandle;

/// AuthenticationOk, then ReadyForQuery.
const WELCOME: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// Carries a client's bytes. Dropping it closes the socket at once, which rolls back whatever was open.
/// The client reports a broken connection by itself.
pub type Carrier = AbortOnDropHandle<()>;

impl Login {
    /// `notified` is called for each `NOTIFY` that the connection listens for.
    pub async fn into_client(self, notified: impl Fn() + Send + 'static) -> Result<(Client, Carrier)> {
        let socket = Welcoming { socket: self.wire.socket, welcome: WELCOME, started: false };
        let (client, mut connection) =
            Config::new().user("-").ssl_mode(SslMode::Disable).connect_raw(socket, NoTls).await?;
        let carry = async move {
            while let Some(Ok(message)) = std::future::poll_fn(|cx| connection.poll_message(cx)).await {
                if matches!(message, AsyncMessage::Notification(_)) {
                    notified();
                }
            }
        };
        Ok((client, Carrier::new(tokio::spawn(carry))))
    }

    /// sqlx takes no socket of ours, so it connects to one in a private folder, which is relayed.
    pub async fn into_sqlx(mut self) -> Result<(PgConnection, Carrier)> {
        let folder =
            tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir()?;
        let listener = UnixListener::bind(folder.path().join(".s.PGSQL.1"))?;
        let relay = async move {
            let (mut near, _) = listener.accept().await?;
            let length = near.read_u32().await?;
            near.read_exact(&mut vec![0; length as usize - 4]).await?;
            near.write_all(WELCOME).await?;
            tokio::io::copy_bidirectional(&mut near, &mut self.wire.socket).await
        };
        let carrier = Carrier::new(tokio::spawn(async move { drop(relay.await) }));
        let options = PgConnectOptions::new_without_pgpass().socket(folder.path()).port(1).ssl_mode(PgSslMode::Disable);
        Ok((PgConnection::connect_with(&options).await.map_err(|error| Error::failed(error.to_string()))?, carrier))
    }
}

struct Welcoming {
    socket: Box<dyn Socket>,
    /// What is left of it to read.
    welcome: &'static [u8],
    started: bool,
}

impl AsyncRead for Welcoming {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.welcome.is_empty() {
            Pin::new(&mut self.socket).poll_read(cx, buffer)
        } else {
            Pin::new(&mut self.welcome).poll_read(cx, buffer)
        }
    }
}

impl AsyncWrite for Welcoming {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if std::mem::replace(&mut self.started, true) {
            Pin::new(&mut self.socket).poll_write(cx, bytes)
        } else {
            Poll::Ready(Ok(bytes.len()))
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
