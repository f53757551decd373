//! A logical replication connection, which `tokio-postgres` does not offer.

use super::endpoint::{Endpoint, SslMode};
use super::session::{KEEPALIVE, NO_TRANSACTION_TIMEOUT, startup_options};
use super::{Access, EPOCH_MICROS, Lsn, tls};
use crate::error::{Context, Error, Result};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

const READ_BYTES: usize = 256 << 10;
/// `postgres-protocol` does not know this message.
const COPY_BOTH_RESPONSE: u8 = b'W';

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub enum Event {
    /// One pgoutput message, and when the server sent it.
    Data { message: Bytes, sent_micros: i64 },
    /// Everything that committed before `sent` has been sent.
    Keepalive { sent: Lsn, reply: bool },
}

pub struct Replication {
    socket: Box<dyn Socket>,
    input: BytesMut,
    place: String,
}

impl Replication {
    pub async fn connect(endpoint: &Endpoint, place: String, application: &str) -> Result<Self> {
        let connecting = async {
            let mut connection = Self { socket: open(endpoint).await?, input: BytesMut::new(), place: place.clone() };
            connection.log_in(endpoint, application).await?;
            Ok(connection)
        };
        let mut connection = endpoint.in_time(connecting).await.context(format_args!("{place}, for replication"))?;
        connection.command(NO_TRANSACTION_TIMEOUT).await?;
        Ok(connection)
    }

    async fn log_in(&mut self, endpoint: &Endpoint, application: &str) -> Result<()> {
        let options = startup_options(endpoint, Access::Read);
        let parameters = [
            ("user", endpoint.user.as_str()),
            ("database", &endpoint.dbname),
            ("replication", "database"),
            ("application_name", application),
            ("client_encoding", "UTF8"),
            ("options", &options),
        ];
        self.send(|out| frontend::startup_message(parameters, out)).await?;
        let password = endpoint.get("password").unwrap_or_default().as_bytes();
        let mut scram = sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported());
        loop {
            match self.receive().await? {
                Message::AuthenticationCleartextPassword => {
                    self.send(|out| frontend::password_message(password, out)).await?
                }
                Message::AuthenticationMd5Password(body) => {
                    let hash = md5_hash(endpoint.user.as_bytes(), password, body.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                Message::AuthenticationSasl(_) => {
                    self.send(|out| frontend::sasl_initial_response(sasl::SCRAM_SHA_256, scram.message(), out)).await?;
                }
                Message::AuthenticationSaslContinue(body) => {
                    scram.update(body.data())?;
                    self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                }
                Message::AuthenticationSaslFinal(body) => scram.finish(body.data())?,
                Message::AuthenticationOk | Message::BackendKeyData(_) => {}
                Message::ReadyForQuery(_) => return Ok(()),
                _ => return Err(Error::blocked("the server asks for a kind of authentication that is not supported")),
            }
        }
    }

    /// Runs a command, and returns the last row that it gave. After an error the connection is of no use.
    pub async fn command(&mut self, command: &str) -> Result<Vec<String>> {
        let running = async {
            self.send(|out| frontend::query(command, out)).await?;
            let mut row = Vec::new();
            loop {
                match self.receive().await? {
                    Message::DataRow(body) => {
                        let text = |range: Option<_>| {
                            Ok(String::from_utf8_lossy(&body.buffer()[range.unwrap_or(0..0)]).into_owned())
                        };
                        row = body.ranges().map(text).collect()?;
                    }
                    Message::ReadyForQuery(_) => return Ok::<_, Error>(row),
                    _ => {}
                }
            }
        };
        running.await.context(&self.place)
    }

    /// Asks for the stream. A refusal comes as an error from [`Self::buffered`].
    pub async fn start(&mut self, slot: &str, publication: &str, from: Lsn) -> Result<()> {
        let command = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names '{publication}', messages 'true')"
        );
        self.send(|out| frontend::query(&command, out)).await.context(&self.place)
    }

    /// The next event that has been read in full, if any.
    pub fn buffered(&mut self) -> Result<Option<Event>> {
        match self.parse().context(&self.place)? {
            None => Ok(None),
            Some(Message::CopyData(body)) => {
                let mut data = body.into_bytes();
                match data.first() {
                    Some(b'w') if data.len() > 25 => {
                        data.advance(17);
                        let sent_micros = data.get_i64().saturating_add(EPOCH_MICROS);
                        Ok(Some(Event::Data { message: data, sent_micros }))
                    }
                    Some(b'k') if data.len() == 18 => {
                        Ok(Some(Event::Keepalive { sent: Lsn((&data[1..]).get_u64()), reply: data[17] == 1 }))
                    }
                    _ => Err(Error::failed(format!("{}: a replication message cannot be read", self.place))),
                }
            }
            Some(_) => Err(Error::failed(format!("{}: the server ended the stream", self.place))),
        }
    }

    /// Waits for more bytes, and returns how many came. Nothing is lost if it is cancelled.
    pub async fn read(&mut self) -> Result<usize> {
        self.fill().await.context(&self.place)
    }

    /// Lets the server forget everything before `flushed`.
    pub async fn acknowledge(&mut self, flushed: Lsn) -> Result<()> {
        let mut status = BytesMut::from(&b"r"[..]);
        // Written, flushed and applied; then a clock that the server only displays, and "no reply".
        (0..3).for_each(|_| status.put_u64(flushed.0));
        status.put_bytes(0, 9);
        self.send(|out| frontend::CopyData::new(status).map(|data| data.write(out))).await.context(&self.place)
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut output = BytesMut::new();
        write(&mut output)?;
        self.socket.write_all(&output).await?;
        Ok(self.socket.flush().await?)
    }

    async fn fill(&mut self) -> Result<usize> {
        if self.input.capacity() - self.input.len() < READ_BYTES / 2 {
            self.input.reserve(READ_BYTES);
        }
        match self.socket.read_buf(&mut self.input).await? {
            0 => Err(Error::failed("the server closed the replication connection")),
            bytes => Ok(bytes),
        }
    }

    async fn receive(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.parse()? {
                return Ok(message);
            }
            self.fill().await?;
        }
    }

    fn parse(&mut self) -> Result<Option<Message>> {
        while let Some(header) = Header::parse(&self.input)? {
            let len = header.len() as usize + 1;
            if header.tag() == COPY_BOTH_RESPONSE && self.input.len() >= len {
                self.input.advance(len);
                continue;
            }
            match Message::parse(&mut self.input)? {
                Some(Message::NoticeResponse(_) | Message::ParameterStatus(_)) => {}
                Some(Message::ErrorResponse(body)) => return Err(server_error(&body)?),
                message => return Ok(message),
            }
        }
        Ok(None)
    }
}

fn server_error(body: &ErrorResponseBody) -> Result<Error> {
    let field = |code: u8| -> Result<String> {
        let found = body.fields().find(|field| Ok(field.type_() == code))?;
        Ok(found.map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned()).unwrap_or_default())
    };
    Ok(Error::server(&field(b'C')?, &field(b'M')?, None))
}

async fn open(endpoint: &Endpoint) -> Result<Box<dyn Socket>> {
    if endpoint.host.starts_with('/') {
        return Ok(Box::new(UnixStream::connect(format!("{}/.s.PGSQL.{}", endpoint.host, endpoint.port)).await?));
    }
    let mut tcp = TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?;
    tcp.set_nodelay(true)?;
    socket2::SockRef::from(&tcp)
        .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
    if endpoint.sslmode == SslMode::Disable {
        return Ok(Box::new(tcp));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await?;
    match tcp.read_u8().await? {
        b'S' => {
            let Ok(tls) = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut tls::connector(endpoint)?, &endpoint.host);
            Ok(Box::new(tls.connect(tcp).await?))
        }
        _ if endpoint.sslmode == SslMode::Prefer => Ok(Box::new(tcp)),
        _ => Err(Error::failed("the server does not offer TLS")),
    }
}
