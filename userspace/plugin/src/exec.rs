//! Runs `fairlead` in a container, through the API server.

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fairlead_api::Response;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, AttachedProcess};
use kube::{Api, Client};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

use crate::cluster::within;

const BUFFER_BYTES: usize = 64 << 10;
const MAX_OUTPUT_BYTES: u64 = 256 << 20;
/// The first `explain` waits for the kernel to verify the programs.
const MAX_SILENCE: Duration = Duration::from_secs(130);

pub struct Container {
    pub namespace: String,
    pub pod: String,
    pub name: &'static str,
}

/// The API server does not let this user do it.
#[derive(Debug)]
struct Refusal(String);

impl std::error::Error for Refusal {}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_refusal(error: &anyhow::Error) -> bool {
    error.is::<Refusal>()
}

/// The API server's own sentence, which names a missing permission.
pub fn described(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            Refusal(status.message).into()
        }
        kube::Error::Api(status) => anyhow!(status.message),
        other => anyhow!("{other}"),
    }
}

pub struct Process {
    process: AttachedProcess,
    stdout: Pin<Box<dyn AsyncBufRead>>,
    /// Open for as long as the process is wanted.
    _stdin: Option<Box<dyn AsyncWrite>>,
}

pub struct Finished {
    pub stdout: Vec<u8>,
    /// Why it failed, if it did.
    pub failure: Option<String>,
}

impl Finished {
    pub fn successful(self) -> Result<Vec<u8>> {
        self.failure
            .map_or(Ok(self.stdout), |why| Err(anyhow!(why)))
    }
}

impl Process {
    pub async fn start(
        client: &Client,
        container: &Container,
        arguments: &[&str],
        input: Option<&[u8]>,
    ) -> Result<Self> {
        let parameters = (AttachParams::default()
            .container(container.name)
            .stdin(input.is_some()))
        .max_stdin_buf_size(input.map_or(1, <[u8]>::len))
        .max_stdout_buf_size(BUFFER_BYTES)
        .max_stderr_buf_size(BUFFER_BYTES);
        let pods = Api::<Pod>::namespaced(client.clone(), &container.namespace);
        let command = ["fairlead"].iter().chain(arguments).copied();
        let started = pods
            .exec(&container.pod, Vec::from_iter(command), &parameters)
            .await;
        let mut process = started.map_err(described).map_err(|error| match is_refusal(&error) {
            true if container.name == "agent" && !error.to_string().contains("fairlead-viewer") => error.context(format!(
                "this needs `get` and `create` on pods/exec in {}, which the Role fairlead-viewer gives",
                container.namespace
            )),
            _ => error,
        })?;
        let mut stdin = process.stdin();
        if let Some((stdin, input)) = stdin.as_mut().zip(input) {
            stdin.write_all(input).await?;
        }
        let stdout = process.stdout().context("the process has no output")?;
        Ok(Self {
            process,
            stdout: Box::pin(BufReader::new(stdout)),
            _stdin: stdin.map(|it| Box::new(it) as _),
        })
    }

    pub async fn finish(&mut self) -> Result<Finished> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let (errors, status) = (self.process.stderr(), self.process.take_status());
        let errors = errors.context("the process has no output")?;
        let (mut output, mut errors) = (
            (&mut self.stdout).take(MAX_OUTPUT_BYTES),
            errors.take(MAX_OUTPUT_BYTES),
        );
        tokio::try_join!(
            output.read_to_end(&mut stdout),
            errors.read_to_end(&mut stderr)
        )?;
        ensure!(
            (stdout.len() as u64) < MAX_OUTPUT_BYTES,
            "its answer is larger than 256 MiB"
        );
        let stderr = String::from_utf8_lossy(&stderr);
        let said = stderr.lines().find_map(|line| line.strip_prefix("error: "));
        let failure = match status.context("the process has no status")?.await {
            Some(status) if status.status.as_deref() == Some("Success") => None,
            _ if said.is_some_and(|it| it.starts_with("unrecognized subcommand")) => {
                Some("its agent is too old for this command: upgrade it".into())
            }
            _ if said.is_some() => said.map(Into::into),
            Some(status) => Some(status.message.unwrap_or_default()),
            None => Some("the connection ended early".into()),
        };
        Ok(Finished { stdout, failure })
    }
}

/// The lines that `fairlead query` prints.
pub struct Answer(Process);

impl Answer {
    /// Waits for the first line, which only shows that the node is there.
    pub async fn begin(process: Process) -> Result<Self> {
        let mut answer = Self(process);
        answer.next().await.map(|_| answer)
    }

    /// None at the end of a whole answer.
    pub async fn next(&mut self) -> Result<Option<Response>> {
        let mut line = Vec::new();
        let mut output = (&mut self.0.stdout).take(MAX_OUTPUT_BYTES);
        within(MAX_SILENCE, async {
            Ok(output.read_until(b'\n', &mut line).await?)
        })
        .await?;
        if line.last() != Some(&b'\n') {
            self.0.finish().await?.successful()?;
            bail!("its answer ended early");
        }
        let response = serde_json::from_slice(&line);
        match response
            .context("cannot understand its answer: use the plugin of the agent's version")?
        {
            Response::Done => Ok(None),
            Response::Failed { message } => bail!(message),
            response => Ok(Some(response)),
        }
    }
}
