//! Talks to the agent.

use std::time::Duration;

use fairlead_api::cni::{AddRequest, CniRequest, CniResponse, Code, PodInterface};
use fairlead_api::{Client, ClientError, Request, Response};

use crate::config::Config;
use crate::{Result, link};

/// Less than the kubelet's two minutes, so that our message is the one that it shows.
const TIMEOUT: Duration = Duration::from_secs(100);

pub struct Agent(Client);

impl Agent {
    pub fn of(config: &Config) -> Self {
        Self(Client::new(&config.socket).with_timeout(TIMEOUT))
    }

    pub fn add(&self, request: &AddRequest) -> Result<PodInterface> {
        let answer = self.0.call(&Request::Cni(CniRequest::Add(request.clone())));
        if matches!(
            answer,
            Err(ClientError::CutShort | ClientError::TimedOut(_))
        ) {
            // The agent cannot undo its half of the work. If this fails too, DEL is next.
            let _ = link::delete(&request.attachment.host_device());
        }
        interface(understand(answer)?)
    }

    pub fn ask(&self, request: CniRequest) -> Result<PodInterface> {
        interface(understand(self.0.call(&Request::Cni(request)))?)
    }

    pub fn tell(&self, request: CniRequest) -> Result<()> {
        understand(self.0.call(&Request::Cni(request))).map(drop)
    }
}

fn understand(answer: std::result::Result<Response, ClientError>) -> Result<Option<PodInterface>> {
    match answer {
        Ok(Response::Cni(CniResponse::Interface(interface))) => Ok(Some(interface)),
        Ok(Response::Cni(CniResponse::Done)) => Ok(None),
        Ok(Response::Cni(CniResponse::Failed(error))) => Err(error),
        Ok(_) => Err(Code::INTERNAL.because("the agent answered another question")),
        Err(ClientError::Down(socket)) => Err(Code::TRY_LATER.because(format_args!(
            "no Fairlead agent is listening at {}: check its pod on this node",
            socket.display()
        ))),
        Err(error @ (ClientError::CutShort | ClientError::TimedOut(_))) => {
            Err(Code::TRY_LATER.because(error))
        }
        Err(error @ (ClientError::Denied(_) | ClientError::Io(..))) => Err(Code::IO.because(error)),
        Err(error) => Err(Code::INTERNAL.because(error)),
    }
}

fn interface(answer: Option<PodInterface>) -> Result<PodInterface> {
    answer.ok_or_else(|| Code::INTERNAL.because("the agent's answer has no interface"))
}
