// `sqlx::migrate!` reads the folder at compile time, which Cargo would not notice.
fn main() {
    println!("cargo:rerun-if-changed=migrations");
}
