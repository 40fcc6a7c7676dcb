# Print the log evidence and the seconds of two bridge sampling methods.
# evidence.py evaluates the log density, through the pipes "requests" and "responses".
suppressMessages(library(bridgesampling))

directory <- commandArgs(TRUE)[1]
read_doubles <- function(name, count) readBin(file.path(directory, name), "double", count)

shape <- read_doubles("shape", 3)
chain_count <- shape[1]
draw_count <- shape[2]
dimension <- shape[3]
coordinate_names <- paste0("x", seq_len(dimension))
x <- matrix(
  read_doubles("x", prod(shape)),
  ncol = dimension, byrow = TRUE, dimnames = list(NULL, coordinate_names)
)
get_chain <- function(index) coda::mcmc(x[(index - 1) * draw_count + seq_len(draw_count), ])
chains <- coda::mcmc.list(lapply(seq_len(chain_count), get_chain))
upper_bounds <- setNames(rep(Inf, dimension), coordinate_names)

requests <- file(file.path(directory, "requests"), "wb", raw = TRUE)
responses <- file(file.path(directory, "responses"), "rb", raw = TRUE)
evaluate_logp <- function(point, data) {
  writeBin(as.double(point), requests)
  flush(requests)
  readBin(responses, "double", 1)
}

for (method in c("normal", "warp3")) {
  start_time <- Sys.time()
  result <- suppressWarnings(bridge_sampler(
    chains, evaluate_logp,
    data = NULL, lb = -upper_bounds, ub = upper_bounds, method = method, silent = TRUE
  ))
  cat(result$logml, as.numeric(Sys.time() - start_time, units = "secs"), "\n")
}
