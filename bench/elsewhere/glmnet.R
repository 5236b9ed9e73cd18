# Serves outside.py: "fit" runs glmnet, and "save" writes its answer.
suppressMessages(library(glmnet))
folder <- commandArgs(TRUE)[1]
read <- function(name) {
  path <- file.path(folder, name)
  if (file.exists(path)) readBin(path, "double", file.size(path) / 8)
}
y <- read("y")
X <- matrix(read("X"), length(y))
lambdas <- read("lambdas")
folds <- read("folds")

requests <- file("stdin", "r")
cat("ready\n")
while (length(request <- readLines(requests, 1))) {
  if (request == "save") {
    answer <- if (is.null(folds)) as.matrix(found$beta) else found$cvm
    writeBin(as.vector(answer), file.path(folder, "answer"))
  } else if (is.null(folds)) {
    found <- glmnet(X, y, lambda = lambdas, standardize = FALSE)
  } else {
    found <- cv.glmnet(X, y, lambda = lambdas, foldid = folds + 1, standardize = FALSE)
  }
  cat("done\n")
  flush(stdout())
}
