//! `run --listen`: the metrics, the health check, and the page in a real browser.

use crate::copy::{filled, split};
use crate::support::{Proxy, World, program, skip, until};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

async fn serve(world: &World) -> (Child, String) {
    let mut driver = world.spawn("run --listen 0");
    let mut log = BufReader::new(driver.stderr.take().unwrap()).lines();
    let address = log.next_line().await.unwrap().unwrap().split_once("http://").unwrap().1.to_owned();
    tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
    (driver, address)
}

async fn ask(address: &str, request: &str) -> String {
    let (mut socket, mut answer) = (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
    socket.write_all(format!("{request} HTTP/1.1\r\nHost: {address}\r\n\r\n").as_bytes()).await.unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    answer
}

async fn shows(address: &str, path: &str, phrase: &str) {
    until(phrase, async || ask(address, &format!("GET {path}")).await.contains(phrase)).await;
}

#[tokio::test]
async fn a_driver_and_its_standby_serve_metrics_and_health() {
    let world = split(&filled(400, 10), "").await;
    let (port, proxy) = (world.servers[0].port, Proxy::start(world.servers[0].port).await);
    let control = world.shards["old"].replace(&format!(":{port}/"), &format!(":{}/", proxy.port));
    world.plan("test", &format!("control = '{control}'\n{}", crate::copy::SPLIT));
    let (_driver, address) = serve(&world).await;
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    shows(&address, "/metrics", "reshard_phase{move=\"test\",phase=\"verified\"} 1").await;
    world.run(&format!("run --listen {address}")).await.exits(2).says(&["cannot listen on", "a free port"]);
    let (_standby, address) = serve(&world).await;
    shows(&address, "/metrics", "reshard_flow_rows_total{move=\"test\",source=\"old\",target=\"b\"} 200\n").await;
    // A client that says nothing holds up no other.
    let _idle = tokio::net::TcpStream::connect(&address).await.unwrap();
    for (request, status) in [("GET /healthz", 200), ("POST /", 405), ("GET /plan.toml", 404)] {
        assert!(ask(&address, request).await.starts_with(&format!("HTTP/1.1 {status}")), "{request}");
    }

    let (metrics, documented) = (ask(&address, "GET /metrics").await, include_str!("../../docs/monitoring.md"));
    let names = |text: &str| -> Vec<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter_map(|word| word.strip_prefix("reshard_")).map(str::to_owned).collect()
    };
    let served = names(&metrics.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n"));
    assert_eq!(Vec::from_iter(served.iter().filter(|name| !documented.contains(&format!("`{name}")))), [""; 0]);
    assert_eq!(
        Vec::from_iter(
            names(include_str!("../../docs/deploy/alerts.yml")).into_iter().filter(|name| !served.contains(name))
        ),
        [""; 0]
    );

    drop(proxy);
    shows(&address, "/healthz", "HTTP/1.1 503").await;
    assert!(!ask(&address, "GET /metrics").await.contains("lag_seconds"));
}

#[tokio::test]
async fn in_a_browser_names_stay_text_and_no_data_shows() {
    let name = "<img src=x onerror=alert(1)>";
    let schema = format!(
        "CREATE TABLE \"{name}\" (t int, email text, v text, PRIMARY KEY (t, email));
         INSERT INTO \"{name}\" SELECT i % 200, i || '@secret.example', repeat('x', 500) FROM generate_series(1, 1000) i"
    );
    let world = split(&schema, "throttle.copy = '5kB/s'").await;
    let (_driver, address) = serve(&world).await;
    shows(&address, "/", "Tables: 0 of 1 done").await;
    if let Some(chromium) = program("chromium") {
        let (profile, mut browser) = (tempfile::tempdir().unwrap(), Command::new(chromium));
        browser.args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
        ]);
        browser.args([
            "--disable-component-update",
            "--disable-sync",
            "--dump-dom",
            &format!("--user-data-dir={}", profile.path().display()),
        ]);
        browser.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox")).arg(format!("http://{address}/"));
        let dom = String::from_utf8(browser.kill_on_drop(true).output().await.unwrap().stdout).unwrap();
        assert!(
            dom.contains("<td>\"&lt;img src=x onerror=alert(1)&gt;\"</td>")
                && dom.contains("<li class=\"\" aria-current=\"step\">copying"),
            "{dom}"
        );
        assert_eq!(
            ["<img", "<script", "http:", "<g class=\"shard", "<path class=\"flow"].map(|it| dom.matches(it).count()),
            [0, 0, 0, 3, 2],
            "{dom}"
        );
    } else {
        skip("install chromium");
    }

    world.ok("throttle plan.toml off").await;
    world.ok("run --until verified").await;
    world.damage("a", &format!("DELETE FROM \"{name}\" WHERE t = 1")).await;
    world.run("verify").await.exits(4).says(&["@secret.example"]);
    shows(&address, "/", "verify: exit 4").await;
    let (page, url) = (ask(&address, "GET /").await, &world.shards["a"]);
    let password = url.split(['@', ':']).nth(2).unwrap();
    assert!(page.contains("Blocked: ") && !page.contains("secret.example") && !page.contains(password), "{page}");
}
