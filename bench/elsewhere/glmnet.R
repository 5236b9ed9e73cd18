# Serves outside.py: "fit" runs glmnet, and "save" writes its answer.
suppressMessages(library(glmnet))
folder <- commandArgs(TRUE)[1]
read <- function(name) {
  path <- file.path(folder, name)
  if (file.exists(path)) readBin(path, "double", file.size(path) / 8)
}
y <- read("y")
X <- if (is.null(read("starts"))) {
  matrix(read("X"), length(y))
} else {
  starts <- read("starts")
  size <- c(length(y), length(starts) - 1)
  sparseMatrix(read("rows"), p = starts, x = read("X"), dims = size, index1 = FALSE)
}
family <- if (is.null(read("is_logistic"))) "gaussian" else "binomial"
thresh <- c(read("tolerance"), 1e-7)[1]
lambdas <- read("lambdas")
folds <- read("folds")

requests <- file("stdin", "r")
cat("ready\n")
while (length(request <- readLines(requests, 1))) {
  if (request == "save") {
    answer <- if (is.null(folds)) as.matrix(found$beta) else found$cvm
    writeBin(as.vector(answer), file.path(folder, "answer"))
  } else if (is.null(folds)) {
    found <- glmnet(X, y, family, lambda = lambdas, standardize = FALSE, thresh = thresh)
  } else {
    found <- cv.glmnet(X, y, lambda = lambdas, foldid = folds + 1, standardize = FALSE)
  }
  cat("done\n")
  flush(stdout())
}
